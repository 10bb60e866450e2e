from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """What `gpu why` has to say: the code names it, the evidence shows it, and the advice mends it."""

    code: str
    evidence: str
    advice: str
    gpu: int | None = None
    pid: int | None = None
    job: int | None = None
