"""Where the configuration, the database, the logs and the socket are."""

import os

from gpuvalet.model.errors import Failure

HOME_VARIABLE = "GPUVALET_HOME"
SYSTEM_CONFIG = "/etc/gpuvalet/config.toml"
SYSTEM_SOCKET = "/run/gpuvalet/daemon.sock"
SYSTEM_FOLDER = "/var/lib/gpuvalet"


class Home:
    """`$GPUVALET_HOME` when it is set, else the shared daemon's folders when there is one, else this user's."""

    def __init__(self) -> None:
        chosen = os.environ.get(HOME_VARIABLE)
        self.is_chosen = bool(chosen)
        self.is_system = not chosen and (os.path.exists(SYSTEM_SOCKET) or os.path.exists(SYSTEM_CONFIG))
        if chosen:
            self.folder = os.path.abspath(os.path.expanduser(chosen))
            self.config = f"{self.folder}/config.toml"
        elif self.is_system:
            self.folder, self.config = SYSTEM_FOLDER, SYSTEM_CONFIG
        else:
            # Per host, since one home folder is often mounted on many machines.
            self.folder = f"{xdg('XDG_STATE_HOME', '~/.local/state')}/gpuvalet/{os.uname().nodename}"
            self.config = f"{xdg('XDG_CONFIG_HOME', '~/.config')}/gpuvalet/config.toml"
        # Not under XDG_RUNTIME_DIR: cron and Jupyter often lack it, and it vanishes at logout while jobs go on.
        self.socket = SYSTEM_SOCKET if self.is_system else f"{self.folder}/daemon.sock"
        self.database = f"{self.folder}/state.db"
        self.history = f"{self.folder}/history.db"
        self.logs = f"{self.folder}/logs"
        self.runs = f"{self.folder}/runs"
        self.daemon_log = f"{self.folder}/daemon.log"
        self.daemon_lock = f"{self.folder}/daemon.lock"
        self.start_lock = f"{self.folder}/start.lock"

    @property
    def simulation(self) -> str | None:
        """The folder of the simulated machine, in a home that `gpu demo` made."""
        folder = f"{self.folder}/simulated"
        return folder if self.is_chosen and os.path.isdir(folder) else None

    def create(self) -> None:
        advice = f"Set {HOME_VARIABLE} to a folder of your own."
        try:
            os.makedirs(self.folder, mode=0o700, exist_ok=True)
            owner = os.stat(self.folder).st_uid
        except OSError as error:
            raise Failure(f"cannot make {self.folder}: {error.strerror}.", advice) from None
        if os.geteuid() == 0 and owner != 0:
            raise Failure(f"{self.folder} belongs to another user, so root keeps nothing there.", advice)
        if not os.access(self.folder, os.W_OK | os.X_OK):
            raise Failure(f"cannot write in {self.folder}.", advice)


def xdg(variable: str, default: str) -> str:
    folder = os.environ.get(variable, "")
    return folder if os.path.isabs(folder) else os.path.expanduser(default)
