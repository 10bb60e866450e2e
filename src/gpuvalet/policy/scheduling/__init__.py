"""Which job starts when and where, and how it ends. Begin at `plan.py`."""
