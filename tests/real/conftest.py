import shutil
import tempfile
from pathlib import Path

import pytest

from tests.real.sshd import Sshd


@pytest.fixture(scope="module")
def folder():
    """Short enough for sockets, and open to other users, which pytest's own folders are not."""
    made = Path(tempfile.mkdtemp(prefix="gpuvalet-real-", dir="/tmp"))
    made.chmod(0o755)
    yield made
    shutil.rmtree(made)


@pytest.fixture
def sshd(machine):
    server = Sshd(machine)
    yield server
    server.close()
