"""Where gpuvalet keeps its files, and what the configuration says."""
