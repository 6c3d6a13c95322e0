"""From a failure to a small program that shows it."""
