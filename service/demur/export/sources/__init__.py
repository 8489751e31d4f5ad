"""Open a network in whichever form it is kept."""
