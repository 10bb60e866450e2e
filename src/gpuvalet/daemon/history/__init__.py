"""Record who used what, and report on it."""
