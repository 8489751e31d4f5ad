"""Out-of-distribution scores, and the tests that are built on them."""
