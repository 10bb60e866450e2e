"""Speed and memory, beside the peers in the same run. `make bench`, or `python -m bench [status] [queue] [traces]`."""
