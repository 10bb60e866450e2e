import shutil
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def folder():
    """Short enough for sockets, and open to other users, which pytest's own folders are not."""
    made = Path(tempfile.mkdtemp(prefix="gpuvalet-real-", dir="/tmp"))
    made.chmod(0o755)
    yield made
    shutil.rmtree(made)
