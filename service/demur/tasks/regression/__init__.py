"""Give each image some numbers, with their variances and an interval."""
