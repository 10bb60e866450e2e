"""The caches that fill a home folder, and the command that clears each.

Each command names the folder that was measured: a tool's own idea of its cache may be another by now.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from gpuvalet.model.disk import Cache, Usage, is_within, name_of, parent_of
from gpuvalet.model.shell import quoted

CHECKPOINTS = "/.ipynb_checkpoints"
_REMOVE = "rm -rf -- {}"
_LINKED = "files that an environment also links to free nothing"
_HUB = r"find {} -maxdepth 1 \( -name 'models--*' -o -name 'datasets--*' \) -exec rm -rf {{}} +"
_BASES = {"~": "", "$XDG_CACHE_HOME": "/.cache", "$XDG_DATA_HOME": "/.local/share"}


@dataclass(frozen=True)
class Kind:
    name: str
    places: str  # `*` is any folder, for a kind that `mark` identifies
    command: str = _REMOVE
    note: str | None = None
    mark: str | None = None  # a file that it always has


KINDS = (
    Kind("pip", "$XDG_CACHE_HOME/pip $PIP_CACHE_DIR", "pip cache purge --cache-dir {}"),
    Kind("uv", "$XDG_CACHE_HOME/uv $UV_CACHE_DIR", "uv cache clean --cache-dir {}", _LINKED),
    Kind(
        "conda",
        "~/.conda/pkgs ~/miniconda3/pkgs ~/anaconda3/pkgs ~/miniforge3/pkgs ~/mambaforge/pkgs $CONDA_PKGS_DIRS",
        "CONDA_PKGS_DIRS={} conda clean --all",
        _LINKED,
    ),
    Kind(
        "micromamba", "~/micromamba/pkgs $MAMBA_ROOT_PREFIX/pkgs", "CONDA_PKGS_DIRS={} micromamba clean --all", _LINKED
    ),
    Kind("conda", "*/pkgs", "CONDA_PKGS_DIRS={} conda clean --all", _LINKED, mark="urls.txt"),
    Kind("pixi", "$XDG_CACHE_HOME/rattler", note=_LINKED),
    Kind("Poetry", "$XDG_CACHE_HOME/pypoetry/artifacts $POETRY_CACHE_DIR/artifacts"),
    # Never all of HF_HOME, which holds the login token.
    Kind("Hugging Face hub", "$XDG_CACHE_HOME/huggingface/hub $HF_HOME/hub"),
    Kind("Hugging Face hub", "$HF_HUB_CACHE $HUGGINGFACE_HUB_CACHE $TRANSFORMERS_CACHE", _HUB),
    Kind("Hugging Face datasets", "$XDG_CACHE_HOME/huggingface/datasets $HF_HOME/datasets $HF_DATASETS_CACHE"),
    Kind("Hugging Face Xet", "$XDG_CACHE_HOME/huggingface/xet $HF_HOME/xet"),
    Kind("Hugging Face transformers", "$XDG_CACHE_HOME/huggingface/transformers"),
    Kind("torch", "$XDG_CACHE_HOME/torch $TORCH_HOME/hub"),
    Kind("torch extensions", "$XDG_CACHE_HOME/torch_extensions $TORCH_EXTENSIONS_DIR"),
    Kind("keras datasets", "~/.keras/datasets $KERAS_HOME/datasets"),
    Kind("keras models", "~/.keras/models $KERAS_HOME/models"),
    Kind("TensorFlow datasets", "~/tensorflow_datasets $TFDS_DATA_DIR", note="those fetched by hand do not come back"),
    Kind("Kaggle", "$XDG_CACHE_HOME/kagglehub"),
    Kind("Whisper", "$XDG_CACHE_HOME/whisper"),
    Kind("Triton", "~/.triton/cache $TRITON_HOME/.triton/cache $TRITON_CACHE_DIR"),
    Kind("vLLM", "$XDG_CACHE_HOME/vllm $VLLM_CACHE_ROOT"),
    Kind("CUDA kernels", "~/.nv/ComputeCache $CUDA_CACHE_PATH"),
    Kind("wandb", "$XDG_CACHE_HOME/wandb $WANDB_CACHE_DIR/artifacts"),
    Kind("Apptainer", "~/.apptainer/cache ~/.singularity/cache $APPTAINER_CACHEDIR/cache"),
    Kind("npm", "~/.npm/_cacache"),
    Kind("trash", "$XDG_DATA_HOME/Trash", note="what was deleted in Jupyter or on a desktop; it does not come back"),
)


@dataclass(frozen=True)
class Place:
    kind: Kind
    path: str
    is_ending: bool = False  # the default place in anybody's home folder
    variable: str | None = None  # which names this very folder, so that it may hold other things too


def places(env: Mapping[str, str], home: str, resolve: Callable[[str], str]) -> list[Place]:
    """Where each variable points, and also the default, since a cache stays behind when it is moved."""
    found = []
    for kind in KINDS:
        for place in kind.places.split():
            base, slash, rest = place.partition("/")
            if base in _BASES:
                found.append(Place(kind, f"{_BASES[base]}/{rest}", is_ending=True))
                found.append(Place(kind, resolve(f"{home}{_BASES[base]}/{rest}")))
            elif base == "*":
                found.append(Place(kind, f"/{rest}", is_ending=True))
            value = env.get(base[1:], "") if base.startswith("$") else ""
            for folder in value.split(",") if base == "$CONDA_PKGS_DIRS" else [value]:
                if folder.startswith(("/", "~/")):
                    found.append(Place(kind, resolve(folder + slash + rest), variable=None if rest else base))
    return sorted(found, key=lambda place: place.variable is not None)


def caches(usage: Usage, known: list[Place], home: str, exists: Callable[[str], bool]) -> list[Cache]:
    endings = tuple(place.path for place in known)
    found: dict[str, Cache] = {}
    for path in sorted((path for path in usage.folders if path.endswith(endings)), key=len):
        fitting = (
            place
            for place in known
            if (path.endswith(place.path) if place.is_ending else path == place.path)
            and (not place.kind.mark or exists(f"{path}/{place.kind.mark}"))
        )
        place = next(fitting, None)
        if place and not is_within(home, path) and not any(is_within(path, other) for other in found):
            found[path] = _cache(place, path, usage.folders[path])
    return sorted([*found.values(), *_checkpoints(usage, found)], key=lambda cache: -cache.bytes)


def _cache(place: Place, path: str, size: int) -> Cache:
    command, note = place.kind.command, place.kind.note
    # uv, too, removes the whole folder. A variable or a link may point to one that has other uses.
    is_chosen = place.variable or not (place.is_ending or f"/{name_of(path)} " in f"{place.kind.places} ")
    if is_chosen and (command == _REMOVE or place.kind.name == "uv"):
        command = command.replace("-rf", "-rI")
        note = f"look first: {place.variable or 'a link'} points here, and other things may be kept here too"
    return Cache(place.kind.name, path, size, command.format(quoted(path)), note)


def _checkpoints(usage: Usage, others: Mapping[str, Cache]) -> Iterator[Cache]:
    sizes = [
        size
        for path, size in usage.folders.items()
        if path.endswith(CHECKPOINTS)
        and f"{CHECKPOINTS}/" not in f"{parent_of(path)}/"
        and not any(is_within(path, other) for other in others)
    ]
    if sizes:
        command = f"find {quoted(usage.root)} -xdev -type d -name .ipynb_checkpoints -prune -exec rm -rf {{}} +"
        yield Cache("notebook checkpoints", usage.root, sum(sizes), command)
