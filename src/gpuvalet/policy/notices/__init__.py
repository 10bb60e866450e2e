"""What is worth telling, and how often."""
