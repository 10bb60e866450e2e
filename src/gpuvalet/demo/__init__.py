"""A tour of the real commands on simulated GPUs."""
