"""Runs cases in worker processes. The parent never touches the device."""
