"""demur's speed through every interface, beside the fastest other ways to the same answer."""
