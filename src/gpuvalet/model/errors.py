"""Failures that a person can act on."""


class Failure(Exception):
    """Something failed or was refused: the cause, then what to do."""

    exit_code = 1

    def __init__(self, cause: str, advice: str = "", exit_code: int | None = None) -> None:
        super().__init__(f"{cause} {advice}".rstrip())
        self.cause, self.advice = cause, advice
        if exit_code is not None:
            self.exit_code = exit_code


class BadInput(Failure):
    """Wrong usage, or input that cannot be read."""

    exit_code = 2
