"""Start jobs, and follow each to its end."""
