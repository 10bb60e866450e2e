"""What is idle, and what may be ended for its memory."""
