"""Have du walk a tree: a walk in Python takes several times as long. Imports little, since du is started first."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import subprocess
import time
from collections.abc import Callable, Iterator

_SET_PIPE_SIZE = 1031
_PIPE_BYTES = 1 << 20
_GATHER_S = 0.005
_SHOW_S = 0.1
_ALWAYS_KEPT_BYTES = 1 << 20

Batch = list[bytes]  # of SIZE<tab>PATH, each folder after those in it


class Walk:
    """Stays on one file system, follows no link, and counts a file with several names once."""

    def __init__(self, root: str) -> None:
        self._root = root
        self.unreadable = 0
        self._du: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):
            argv, env = ["du", "-x", "-0", "-B1", "--", root], {**os.environ, "LC_ALL": "C"}
            pipes = subprocess.PIPE
            self._du = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=pipes, stderr=pipes)
            assert self._du.stdout
            fcntl.fcntl(self._du.stdout, _SET_PIPE_SIZE, _PIPE_BYTES)

    def close(self) -> None:
        if self._du:
            self._du.kill()

    def folders(self, endings: tuple[str, ...], progress: Callable[[int, str], None]) -> dict[str, int]:
        """The size of each folder that is a thousandth of the whole or a MiB, or whose path has one of `endings`."""
        found = _keep(self._from_du(), endings, progress)
        if self._root not in found:  # there is no du, or it is BusyBox's, which lacks those options
            self.unreadable = 0
            found = _keep(self._by_hand(), endings, progress)
        return found

    def _from_du(self) -> Iterator[Batch]:
        if not (self._du and self._du.stdout and self._du.stderr):
            return
        with self._du.stdout as out, self._du.stderr as err:
            rests = {out: b"", err: b""}
            while rests:
                for pipe in select.select(list(rests), [], [])[0]:
                    chunk = os.read(pipe.fileno(), _PIPE_BYTES)
                    *records, rests[pipe] = (rests[pipe] + chunk).split(b"\0" if pipe is out else b"\n")
                    if not chunk:
                        del rests[pipe]
                    elif pipe is out:
                        yield records
                    else:  # what has vanished meanwhile takes no space
                        self.unreadable += sum(not line.endswith(b"No such file or directory") for line in records)
                if out in rests:
                    time.sleep(_GATHER_S)  # du writes each line alone, and waking this process for each would slow it
        self._du.wait()

    def _by_hand(self) -> Iterator[Batch]:
        top, linked = os.lstat(self._root), set[int]()
        # The second visit to a folder, marked True, comes after all in it. `sums` runs beside the open folders.
        pending, sums = [(os.fsencode(self._root), top.st_blocks * 512, False)], [0]
        while pending:
            path, size, is_done = pending.pop()
            if is_done:
                size = sums.pop()
                sums[-1] += size
                yield [b"%d\t%s" % (size, path)]
                continue
            pending.append((path, 0, True))
            for entry, facts in self._entries(path):
                if facts.st_dev != top.st_dev or facts.st_ino in linked:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append((entry.path, facts.st_blocks * 512, False))
                    continue
                size += facts.st_blocks * 512
                if facts.st_nlink > 1:
                    linked.add(facts.st_ino)
            sums.append(size)

    def _entries(self, path: bytes) -> Iterator[tuple[os.DirEntry[bytes], os.stat_result]]:
        try:
            with os.scandir(path) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        yield entry, entry.stat(follow_symlinks=False)
        except OSError as error:
            self.unreadable += not isinstance(error, FileNotFoundError)


def _keep(batches: Iterator[Batch], endings: tuple[str, ...], progress: Callable[[int, str], None]) -> dict[str, int]:
    wanted, kept = tuple(map(os.fsencode, endings)), {}
    count = largest = least = 0
    shown_at = 0.0
    for batch in batches:
        for record in batch:
            digits, _, path = record.partition(b"\t")
            size = int(digits) if digits.isdigit() else -1
            if size >= least or path.endswith(wanted):
                kept[os.fsdecode(path)] = size
                if size > largest:
                    largest, least = size, min(size // 1000, _ALWAYS_KEPT_BYTES)
        count += len(batch)
        if batch and time.monotonic() > shown_at + _SHOW_S:
            shown_at = time.monotonic()
            progress(count, os.fsdecode(batch[-1].partition(b"\t")[2]))
    return {path: size for path, size in kept.items() if size >= least or path.endswith(endings)}
