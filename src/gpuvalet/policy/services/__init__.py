"""Which services step aside, and their way out and back. Begin at `stewardship.py`."""
