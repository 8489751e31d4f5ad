"""Set thresholds and intervals on images that nothing was fitted to."""
