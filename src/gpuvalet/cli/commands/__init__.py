"""One module a command, each with `configure(parser)` and `run(args) -> exit code`.

Help and completion load them all, so each imports what it works with inside `run`.
"""
