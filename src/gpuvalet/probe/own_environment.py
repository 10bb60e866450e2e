import os

from gpuvalet.probe import procfs


def own_environment() -> dict[str, str]:
    """The environment as the shell gave it: under the C locale, Python adds an LC_CTYPE of its own."""
    environment = dict(os.environ)
    if environment.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        del environment["LC_CTYPE"]
        environment |= procfs.environment("self", "LC_CTYPE")
    return environment
