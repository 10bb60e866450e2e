"""`%load_ext gpuvalet`, for `%gpu` and `%%gpu_submit`."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from gpuvalet.api.errors import Error
from gpuvalet.api.jobs import Job, submit_words
from gpuvalet.model.text import printable
from gpuvalet.notebook import cell_script
from gpuvalet.notebook.health import read_health

_MOST_TOLD = 10


def load_ipython_extension(ipython: Any) -> None:
    """What `%load_ext gpuvalet` calls."""

    def gpu(line: str) -> None:
        """Show this notebook's GPU, its memory against its share, the temperature, findings and the disk quota."""
        with _brief_errors():
            if line.strip():
                raise Error(f"%gpu takes no arguments. For the command, write !gpu {line.strip()}")
            import_module("IPython.display").display(read_health())

    def gpu_submit(line: str, cell: str) -> None:
        """Queue the cell as a job. It takes the options of `gpu submit`, as in `%%gpu_submit --time 1h`.

        The job starts afresh: it has none of the notebook's variables or imports.
        """
        with _brief_errors():
            options = shlex.split(line, comments=True)
            python = ipython.transform_cell(cell)
            cell_script.check(python, ipython.user_ns.keys() - ipython.user_ns_hidden.keys())
            needs_ipython = "get_ipython()" in python
            path = cell_script.save(cell if needs_ipython else python, ".ipy" if needs_ipython else ".py")
            launcher = ["-m", "IPython", "--colors=nocolor", "--HistoryManager.enabled=False"] * needs_ipython
            for text in _told(submit_words(options, [sys.executable, *launcher, path]), path):
                print(printable(text))

    ipython.register_magic_function(gpu, "line")
    ipython.register_magic_function(gpu_submit, "cell")


def _told(jobs: list[Job], path: str) -> Iterator[str]:
    for job in jobs[:_MOST_TOLD]:
        yield f"Job {job.id} ({path}) is {job.state}" + (f": {job.reason}" if job.reason else ".")
    yield from jobs[0].notes
    yield f"`!gpu logs -f {'g' * (len(jobs) > 1)}{jobs[0].id}` shows what it prints, and `!gpu jobs` how far it is."


@contextmanager
def _brief_errors() -> Iterator[None]:
    """IPython shows a UsageError as one line."""
    try:
        yield
    except (Error, ValueError) as error:  # the latter for a quotation that is not closed
        raise import_module("IPython.core.error").UsageError(str(error)) from None
