"""Record: jobs, grants and events in SQLite."""
