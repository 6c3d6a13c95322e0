"""Decides whether a device did what the CPU did. It knows nothing of any one suite."""
