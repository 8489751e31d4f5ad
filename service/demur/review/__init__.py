"""The store of images that are kept for a person to label."""
