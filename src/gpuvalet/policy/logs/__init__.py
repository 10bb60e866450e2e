"""Add up the samples in logs of nvidia-smi to a report, in memory that does not grow with them."""
