"""Where a kernel sits, its threads, and who is over their share."""
