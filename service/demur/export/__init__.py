"""Make bundles: open a network, fit its uncertainty, calibrate it."""
