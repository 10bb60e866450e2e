"""The server's child, which takes a look for each line on its input.

The sampler forks, which a server with threads must not do, and asking the daemon blocks, which its loop must not do.
"""

import contextlib
import os
import pickle
import sys

from gpuvalet.daemon.client import ask_if_up
from gpuvalet.daemon.naming import attributed
from gpuvalet.daemon.overview import read_overview
from gpuvalet.model.errors import Failure
from gpuvalet.model.overview import Overview
from gpuvalet.model.records import overview_from
from gpuvalet.policy.privacy import COMMANDS, NONE, USERS
from gpuvalet.probe.sampler import Sampler
from gpuvalet.settings.config_file import load_config
from gpuvalet.settings.home import Home
from gpuvalet.web.view import View

_ANSWER_S = 1.5


def serve() -> None:
    with contextlib.closing(Sampler(Home().simulation)) as sampler, contextlib.suppress(BrokenPipeError):
        for _ in sys.stdin.buffer:
            data = pickle.dumps(look(Home(), sampler))  # a shared daemon may have been installed meanwhile
            with open(os.dup(1), "wb") as answers:
                answers.write(len(data).to_bytes(4, "big") + data)


def look(home: Home, sampler: Sampler) -> View:
    sampler.ask()
    overview, daemon_is_up = _overview(home)
    privacy = max(_configured_privacy(home), overview.privacy, key=(NONE, COMMANDS, USERS).index)
    return View(attributed(sampler.wait(), overview), overview, daemon_is_up, privacy)


def _overview(home: Home) -> tuple[Overview, bool]:
    """With whether it came from the daemon."""
    try:
        reply = ask_if_up(home, {"op": "overview"}, _ANSWER_S)
    except (Failure, OSError) as error:
        return Overview(problem=str(error)), False
    return (overview_from(reply), True) if reply else (read_overview(home), False)


def _configured_privacy(home: Home) -> str:
    """The daemon says only what applies to its caller, who may be an admin."""
    try:
        return load_config(home.config).privacy
    except Failure:
        return USERS
