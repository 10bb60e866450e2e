from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    """Why something is so. It is worded once, where it is decided, and shown the same everywhere."""

    code: str
    text: str
    advice: str = ""
