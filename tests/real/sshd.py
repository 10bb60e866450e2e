"""A real sshd on loopback, and an `ssh` that knows only it."""

import getpass
import os
import shutil
import socket
from pathlib import Path

from tests.machine import until
from tests.real.components import SYSTEM_PATH, require, run, with_own_mounts


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Sshd:
    """Afterwards the machine's `ssh` reads only `config`, and `add` names hosts in that."""

    def __init__(self, machine):
        require("sshd", "ssh", "ssh-keygen", "unshare", root=True)
        self.machine, self.folder = machine, machine.folder / "ssh"
        self.config, self.known_hosts = self.folder / "config", self.folder / "known_hosts"
        (self.folder / "bin").mkdir(parents=True)
        for key in ("host_key", "user_key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key)
        self.known_hosts.write_text(f"sshd {(self.folder / 'host_key.pub').read_text()}")
        self.config.write_text(
            f"HostName 127.0.0.1\nUser {getpass.getuser()}\nIdentityFile {self.folder}/user_key\n"
            f"UserKnownHostsFile {self.known_hosts}\nHostKeyAlias sshd\n"
        )
        client = self.folder / "bin/ssh"
        client.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {self.config} "$@"\n')
        client.chmod(0o755)
        machine.env |= {"PATH": f"{client.parent}:{machine.env['PATH']}", "XDG_RUNTIME_DIR": str(machine.folder)}

    def add(self, name, variables, *settings):
        """A host whose sessions have these variables; `settings` are lines of sshd_config. Returns its port."""
        port, path = free_port(), self.folder / f"{name}.sshd"
        variables = {"NVML_RIG": self.machine.rig, "HOME": self.machine.folder, **variables}
        lines = [
            *settings,
            f"ListenAddress 127.0.0.1:{port}",
            f"HostKey {self.folder}/host_key",
            f"AuthorizedKeysFile {self.folder}/user_key.pub",
            "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nMaxStartups 100\nMaxSessions 100",
            "SetEnv " + " ".join(f'"{key}={value}"' for key, value in variables.items()),
        ]
        path.write_text("\n".join(lines) + "\n")
        sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:{SYSTEM_PATH}")
        # It insists on /run/sshd, and overwrites its environment with its title, so a parent stays to carry the mark.
        words = ["sh", "-c", '"$@"; :', "sh", "setpriv", "--pdeathsig", "KILL", sshd, "-D", "-e", "-f", path]
        with Path(f"{path}.log").open("w") as log:
            self.machine.spawn(
                with_own_mounts("mount -t tmpfs -o mode=755 run /run; mkdir /run/sshd", *words), stderr=log
            )
        until(lambda: is_listening(port), "sshd")
        with self.config.open("a") as file:
            file.write(f"Host {name}\n  Port {port}\n")
        return port

    def close(self):
        """The servers end with the machine's processes, and their sessions with the clients' masters."""
        for master in self.machine.folder.glob("gpuvalet-ssh-*/*"):
            run("ssh", "-F", "/dev/null", "-S", master, "-O", "exit", "127.0.0.1", expect=None)
