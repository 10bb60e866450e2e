"""Other machines: OpenSSH reaches them, and Slurm schedules on them. It all runs as the user, never in the daemon."""
