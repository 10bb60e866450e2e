"""The one process that hands out GPUs, and the client that talks to it."""
