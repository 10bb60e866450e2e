"""The judgements of `gpu doctor`: facts in, checks out."""
