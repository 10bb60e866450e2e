"""Which folders and files to show: where the space really is, and not each step on the way there."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from gpuvalet.model.disk import Usage, is_within, parent_of

LEAST_SHARE = 0.01
_NEARLY_ALL = 0.9
_FILES_A_FOLDER = 3  # or a row of like shards would crowd out the rest


def holding_files(root: str, folders: Mapping[str, int]) -> list[str]:
    """The folders that have a share worth showing which no folder in them accounts for."""
    own = Counter(folders)
    for path, size in folders.items():
        if path != root:
            own[parent_of(path)] -= size
    return [path for path, size in own.most_common(20) if size >= LEAST_SHARE * folders[root]]


def largest(usage: Usage, closed: Collection[str], most: int) -> list[tuple[int, str, int]]:
    """(depth, path, bytes), each below its parent. Nothing inside a `closed` folder, such as a cache, is shown."""
    least = max(LEAST_SHARE * usage.total_bytes * min(20 / most, 1), 1)
    sizes = {path: size for path, size in {**usage.folders, **usage.files}.items() if size >= least}
    # du gives a file with several names to the first folder that it meets, so another may be smaller than its file.
    sizes = {path: size for path, size in sizes.items() if path != usage.root and size <= _above(usage, path)}
    closed = [folder for folder in closed if folder in sizes]
    sizes = {path: size for path, size in sizes.items() if not any(is_within(parent_of(path), c) for c in closed)}
    passages = {parent_of(path) for path, size in sizes.items() if size >= _NEARLY_ALL * _above(usage, path)}
    # A folder that is nearly all one thing gives way to that, unless something else in it is worth showing too.
    children = Counter(map(parent_of, sizes))
    shown = [path for path in sizes if path not in passages or children[path] > 1]
    shown = sorted(shown, key=lambda path: (-sizes[path], len(path), path))
    files: dict[str, list[str]] = {}
    for path in filter(usage.files.__contains__, shown):
        files.setdefault(parent_of(path), []).append(path)
    crowd = {path for paths in files.values() for path in paths[_FILES_A_FOLDER:]}
    shown = [path for path in shown if path not in crowd][:most]
    below: dict[str | None, list[str]] = {}
    for path in shown:
        nearest = max((other for other in shown if other != path and is_within(path, other)), key=len, default=None)
        below.setdefault(nearest, []).append(path)

    def rows(parent: str | None, depth: int) -> Iterator[tuple[int, str, int]]:
        for path in below.get(parent, ()):
            yield depth, path, sizes[path]
            yield from rows(path, depth + 1)

    return list(rows(None, 0))


def _above(usage: Usage, path: str) -> int:
    return usage.folders.get(parent_of(path), 0)
