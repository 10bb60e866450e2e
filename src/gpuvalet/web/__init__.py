"""Serve what the machine is doing over HTTP."""
