"""The one process that hands out GPUs."""
