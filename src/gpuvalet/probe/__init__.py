"""Observe: the driver, /proc, containers, saved nvidia-smi output and the simulated machine."""
