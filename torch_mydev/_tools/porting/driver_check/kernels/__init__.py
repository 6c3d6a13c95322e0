"""Holds each kernel that a driver offers to mydev_kernels.h, against the CPU."""
