"""Adapters for the libraries that need one. Importing an adapter is what turns it on."""
