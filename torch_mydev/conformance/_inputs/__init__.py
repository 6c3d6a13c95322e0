"""Makes other inputs from a call that works: of other sizes, values and layouts.

A call's arguments are a tree of any shape, with tensors on the CPU.
"""
