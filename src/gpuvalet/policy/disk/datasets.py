"""Which folders are datasets, and what to advise of each. A name alone never leads to a deletion."""

import re
from collections.abc import Collection, Mapping

from gpuvalet.model.disk import COPY, MIB, SAME_NAME, UNSHARED, Dataset, Usage, is_within, name_of, parent_of
from gpuvalet.model.shell import quoted
from gpuvalet.model.units import plural

_MOST_CANDIDATES = 200
_DEEPEST = 6
_HOLDER = re.compile(r"(?i)(.*[-_])?(data|datasets?|corpus|corpora)")
_SPLIT = re.compile(r"(?i)(train|training|val|valid|validation|test|dev)(\d*|[-_].*)")
_FAMOUS = re.compile(
    r"(?i)(?<![a-z])(imagenet|ilsvrc|(ms)?coco|cifar|(fashion|e|k)?mnist|celeba|cityscapes|kitti|voc(devkit)?|ade20k|laion"
    r"|librispeech|common.?voice|openwebtext|wikitext|kinetics|ucf101|nuscenes|places365|ffhq|lsun|svhn)(?![a-z])"
)
_NOT_DATA = re.compile(r"/(\.[^/]*|site-packages|node_modules|(ana|mini)conda\d?|miniforge\d?)(/|$)")
_RESULTS = re.compile(r"(?i)/(runs?|outputs?|results?|logs?|checkpoints?|wandb|experiments?)/")
_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors", ".gguf", ".onnx", ".so")


def candidates(usage: Usage, left_out: Collection[str]) -> list[tuple[str, int]]:
    """What is worth comparing with the shared folders, each folder before what is in it."""
    sizes = {**usage.folders, **usage.files}
    found = []
    for path in sorted((path for path, size in sizes.items() if size >= MIB), key=lambda path: -sizes[path]):
        rest = path[len(usage.root.rstrip("/")) :]
        is_near = rest.count("/") <= _DEEPEST and not _NOT_DATA.search(rest)
        if is_near and not any(is_within(path, folder) for folder in left_out):
            found.append((path, sizes[path]))
            if len(found) == _MOST_CANDIDATES:
                break
    return sorted(found, key=lambda each: each[0].count("/"))


def sign_of_data(path: str, size: int, usage: Usage, inside: Collection[str]) -> str | None:
    """Why it passes for a dataset that is worth sharing. `inside` has the names of the folders in it."""
    if size < min(max(usage.total_bytes // 20, 5 * MIB), 1024 * MIB) or _RESULTS.search(f"{path[len(usage.root) :]}/"):
        return None
    name = name_of(path)
    if sum(bool(_SPLIT.fullmatch(each)) for each in inside) >= 2:
        return "it is split for training and testing"
    if _FAMOUS.search(name):
        return "it is named like a public dataset"
    if _HOLDER.fullmatch(name_of(parent_of(path))) and parent_of(path) != usage.root:
        return f"it lies in {name_of(parent_of(path))}/"
    return None


def is_data(lengths: Mapping[str, int], name: str) -> bool:
    """A project that is called after its dataset has code, or is mostly weights."""
    weights = sum(length for rest, length in lengths.items() if (name + rest).endswith(_WEIGHTS))
    scripts = sum(rest.count("/") == 1 and rest.endswith((".py", ".ipynb")) for rest in lengths)
    has_git = any(rest.startswith("/.git/") for rest in lengths)
    return bool(lengths) and not scripts and not has_git and weights * 2 < sum(lengths.values())


def is_telling_name(path: str) -> bool:
    """Whether a namesake in a shared folder is worth a mention; every machine has many a `data` and `train`."""
    return not (_HOLDER.fullmatch(name_of(path)) or _SPLIT.fullmatch(name_of(path)))


def copy(path: str, size: int, twin: str, *, is_file: bool, compared: int, read: int) -> Dataset:
    """The evidence is a sample, so the command compares every byte before it removes anything."""
    mine, theirs = quoted(path), quoted(twin)
    if is_file:
        evidence, check = "its length, and parts of its contents, are the same", f"cmp {mine} {theirs}"
    else:
        evidence = f"{plural(compared, 'file')} compared by name and length, and {read} in parts of their contents"
        check = f"diff -rq --no-dereference {mine} {theirs}"
    return Dataset(path, size, COPY, twin, evidence, f"{check} && rm -rf {mine} && ln -s {theirs} {mine}")


def namesake(path: str, size: int, other: str) -> Dataset:
    return Dataset(path, size, SAME_NAME, other, "its files differ, or cannot be read; keep yours", None)


def unshared(path: str, size: int, sign: str, shared: str) -> Dataset:
    mine, theirs = quoted(path), quoted(f"{shared.rstrip('/')}/{name_of(path)}")
    return Dataset(
        path, size, UNSHARED, shared, sign, f"test ! -e {theirs} && mv -T {mine} {theirs} && ln -s {theirs} {mine}"
    )
