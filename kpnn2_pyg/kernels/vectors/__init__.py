"""Vectors of 16 samples for Numba: what the CPU kernels are written in."""
