"""What the daemon does for each kind of request. `daemon/access.py` says who may send which."""
