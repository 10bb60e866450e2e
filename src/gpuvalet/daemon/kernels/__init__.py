"""Seat the kernels, and hold them and shared jobs to their limits."""
