"""The user's side: ask the daemon, look at the machine, and gather what a command, the TUI or the page shows."""
