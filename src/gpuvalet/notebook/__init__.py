"""Jupyter: wrapped kernels, the magics, and notebooks as jobs."""
