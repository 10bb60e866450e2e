"""Under sudo, what a user can change is touched with that user's rights, and run with nobody's."""

import os
import pwd
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_NOBODY = 65534
_MOST_LINKS = 40


@contextmanager
def over(path: Path) -> Iterator[str | None]:
    """With the rights of the first user who owns a step of the path, and could turn it anywhere. Gives their name."""
    uid = _first_owner(path) if os.geteuid() == 0 else 0
    if not uid:
        yield None
        return
    try:
        entry = pwd.getpwuid(uid)
        name, gid, groups = entry.pw_name, entry.pw_gid, os.getgrouplist(entry.pw_name, entry.pw_gid)
    except KeyError:
        name, gid, groups = str(uid), _NOBODY, []
    own_gid, own_groups = os.getegid(), os.getgroups()
    try:
        os.setgroups(groups)
        os.setegid(gid)
        os.seteuid(uid)
        yield name
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
        os.setgroups(own_groups)


def exit_code_of(argv: Sequence[str | Path], timeout_s: float) -> int:
    """Root lends it neither its rights, its variables nor its terminal."""
    is_root, null = os.geteuid() == 0, subprocess.DEVNULL
    return subprocess.run(
        argv,
        stdin=null,
        stdout=null,
        stderr=null,
        cwd="/",
        timeout=timeout_s,
        start_new_session=is_root,
        env={"PATH": os.defpath} if is_root else None,
        user=_NOBODY if is_root else None,
        group=_NOBODY if is_root else None,
        extra_groups=[] if is_root else None,
    ).returncode


def _first_owner(path: Path, links: int = 0) -> int:
    """0 when all of it that exists is root's."""
    path = path.absolute()
    for step in (*reversed(path.parents), path):
        try:
            uid = step.lstat().st_uid
        except OSError:
            return 0
        if uid:
            return uid
        if step.is_symlink() and links < _MOST_LINKS:
            return _first_owner(step.parent / step.readlink() / path.relative_to(step), links + 1)
    return 0
