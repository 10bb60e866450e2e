"""The rules of `gpu why` for what runs now. Each is one pure function from a `Case` to findings."""
