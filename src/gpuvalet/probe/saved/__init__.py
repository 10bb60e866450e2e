"""Read what nvidia-smi printed earlier, or on another machine."""
