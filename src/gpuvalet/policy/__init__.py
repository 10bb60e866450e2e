"""Decide: pure functions from a snapshot and the jobs to what should happen, and why."""
