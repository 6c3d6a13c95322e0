"""The cases of each family of kernels, with what the CPU makes of them."""
