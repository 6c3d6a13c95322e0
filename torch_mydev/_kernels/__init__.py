"""The ways to run an op that are written in Python: a vendor's kernels, and decompositions."""
