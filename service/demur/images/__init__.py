"""From files and bytes to the pixels that a network reads."""
