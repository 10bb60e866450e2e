"""The `gpu` command. It parses arguments and formats answers; it decides nothing."""
