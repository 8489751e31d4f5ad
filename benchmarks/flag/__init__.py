"""The flag as it is served, beside other detectors of out-of-distribution images."""
