"""The judgements of `gpu disk`."""
