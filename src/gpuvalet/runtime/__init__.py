"""Act: start a job, pass signals to it, and end what it leaves behind."""
