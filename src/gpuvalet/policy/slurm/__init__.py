"""A request in Slurm's words, and Slurm's answers in ours."""
