"""`gpu why` for what has ended."""

from gpuvalet.cli.views.findings import Answer
from gpuvalet.model.job import Job
from gpuvalet.settings.home import Home


def explain_log(home: Home, path: str) -> Answer:
    raise NotImplementedError


def explain_job(home: Home, job: Job) -> Answer:
    raise NotImplementedError
