"""`docker run` as a job's command. The engine starts the container, so no environment or process tree holds it."""

import csv
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuvalet.model.commands import base_name
from gpuvalet.model.errors import BadInput
from gpuvalet.model.job import Grant, Job
from gpuvalet.model.variables import JOB_ID, JOB_LABEL, JOB_MARKER

_ENGINES = ("docker", "podman", "nvidia-docker")
_PREFIXES = "sudo doas env exec time timeout nice ionice chrt nohup setsid stdbuf taskset numactl".split()
_SHELLS = ("sh", "bash", "dash", "zsh")
# The options that take no value. Knowing them is what it takes to find where the image's name is.
_ENGINE_SWITCHES = "-D -r --debug --noout --remote --syslog --tls --tlsverify --transient-store".split()
_RUN_SWITCHES = """--detach --disable-content-trust --env-host --help --http-proxy --init --interactive
    --no-healthcheck --no-hostname --no-hosts --oom-kill-disable --passwd --privileged --publish-all --quiet
    --read-only --read-only-tmpfs --replace --rm --rmi --rootfs --sig-proxy --tls-verify --tty --unsetenv-all
    --use-api-socket""".split()
_RUN_LETTERS = "diPqt"
_CDI = "nvidia.com/gpu="
_HIDDEN_RUN = r"\b(docker|podman)\s+(container\s+)?run\b[^;|&]*(--gpus|nvidia\.com/gpu|--runtime[= ]nvidia)"


class _Option(NamedTuple):
    name: str
    value: str | None


class _Run(NamedTuple):
    engine: list[str]  # all before `run`
    options: list[_Option]
    rest: list[str]  # the image and its command

    def has(self, *names: str) -> bool:
        return any(option.name in names and option.value not in ("false", "0") for option in self.options)


class Container(NamedTuple):
    argv: list[str]
    engine: list[str]
    label: str
    note: str


def check(argv: Sequence[str]) -> str | None:
    """Refuse what would escape its grant for sure. Returns a warning for what may."""
    if run := _parse(argv):
        if run.has("-d", "--detach"):
            advice = "Leave out -d; `gpu submit` runs it in the background."
            raise BadInput("with -d the job would end at once, and give up its GPUs.", advice)
        return None
    text = " ".join(argv)
    is_hidden = re.search(_HIDDEN_RUN, text) and "CUDA_VISIBLE_DEVICES" not in text
    if is_hidden and any(base_name(word) in _SHELLS for word in argv):
        advice = "Make `docker run` the command itself, and gpu gives it the right GPUs."
        raise BadInput("a container started by a shell would not be held to the job's GPUs.", advice)
    if is_hidden or re.match(r"(sudo )?(\S*/)?(docker|podman)[ -](compose|start|exec)\b", text):
        return "a container is held to a job's GPUs only if `docker run` is the command itself; this one is not"
    return None


def confined(argv: Sequence[str], job: Job) -> Container | None:
    """The command with the granted GPUs in place of those that it asks for; None unless it runs a container."""
    run = _parse(argv)
    if run is None:
        return None
    uses_cdi = any(map(_is_cdi, run.options)) or (run.has("--gpus") and "podman" in map(base_name, run.engine))
    asks = uses_cdi or any(option.name == "--gpus" for option in run.options)
    is_restricted = (asks or _Option("--runtime", "nvidia") in run.options) and not run.has("--privileged")
    uuids = ",".join(grant.uuid or str(grant.index) for grant in job.grants)

    def stays(option: _Option) -> bool:
        variable, has_value, _ = (option.value or "").partition("=") if option.name in ("-e", "--env") else ("", "", "")
        if variable == "CUDA_VISIBLE_DEVICES":  # inside, GPUs count from 0, so the host's numbers are wrong there
            return bool(has_value) and is_restricted
        return variable != "NVIDIA_VISIBLE_DEVICES" and option.name != "--gpus" and not _is_cdi(option)

    added = [
        _Option("--label", f"{JOB_LABEL}={job.label}"),
        _Option("-e", f"{JOB_ID}={job.id}"),
        _Option("-e", JOB_MARKER),
    ]
    if uses_cdi:
        added += [_Option("--device", _CDI + _cdi_name(grant)) for grant in job.grants]
    else:
        added += [_Option("-e", f"NVIDIA_VISIBLE_DEVICES={uuids or 'void'}")]
        added += [_Option("--gpus", ",".join([f'"device={uuids}"', *_extras(run)]))] if asks and uuids else []
    if not is_restricted or run.has("--env-file", "--env-host"):
        added += [_Option("-e", f"CUDA_VISIBLE_DEVICES={uuids}")]
    words = [word for option in (*filter(stays, run.options), *added) for word in _words(option)]
    has_way_in = is_restricted or run.has("--privileged", "--device") or not job.grants
    note = "" if has_way_in else "the container asks for no GPU; with --gpus all it gets those of this job"
    return Container([*run.engine, "run", *words, *run.rest], run.engine, job.label, note)


def _parse(argv: Sequence[str]) -> _Run | None:
    words = _unwrapped(argv)
    starts = [at for at, word in enumerate(words) if base_name(word) in _ENGINES]
    is_prefixed = bool(words) and base_name(words[0]) in _PREFIXES
    return next(filter(None, (_parse_from(words, at) for at in starts if is_prefixed or not at)), None)


def _parse_from(words: list[str], start: int) -> _Run | None:
    at = start + 1
    while at < len(words) and words[at].startswith("-"):
        at += 1 if "=" in words[at] or words[at] in _ENGINE_SWITCHES or re.match(r"-[^-].", words[at]) else 2
    engine, rest = words[:at], words[at + (words[at : at + 1] == ["container"]) :]
    if rest[:1] != ["run"]:
        return None
    options, rest = list[_Option](), rest[1:]
    while rest and rest[0].startswith("-") and rest[0] != "--":
        options += _take_options(rest)
    return _Run(engine, options, rest)


def _unwrapped(argv: Sequence[str]) -> list[str]:
    """A shell that is given one plain command, as a line of a file is, adds nothing to it."""
    is_line = len(argv) == 3 and base_name(argv[0]) in _SHELLS and argv[1] == "-c"
    try:
        return shlex.split(argv[2]) if is_line and not re.search(r"[$`;|&<>()*?~#{\[\n]", argv[2]) else list(argv)
    except ValueError:
        return list(argv)


def _take_options(words: list[str]) -> Iterator[_Option]:
    word = words.pop(0)
    if word.startswith("--"):
        name, has_value, value = word.partition("=")
        yield _Option(name, value if has_value else None if name in _RUN_SWITCHES or not words else words.pop(0))
        return
    for at, letter in enumerate(word[1:], 2):  # bundled, as in -it or -eNAME=1
        if letter in _RUN_LETTERS and word[at : at + 1] != "=":
            yield _Option(f"-{letter}", None)
        else:
            yield _Option(f"-{letter}", word[at:].removeprefix("=") if word[at:] or not words else words.pop(0))
            return


def _words(option: _Option) -> list[str]:
    if option.value is None:
        return [option.name]
    is_switch = option.name in _RUN_SWITCHES or option.name[1] in _RUN_LETTERS
    return [f"{option.name}={option.value}"] if is_switch else [option.name, option.value]


def _is_cdi(option: _Option) -> bool:
    return option.name == "--device" and (option.value or "").startswith(_CDI)


def _cdi_name(grant: Grant) -> str:
    return str(grant.index) if grant.mig is None else f"{grant.index}:{grant.mig}"


def _extras(run: _Run) -> Iterator[str]:
    """What --gpus says besides which GPUs."""
    for option in run.options:
        for field in next(csv.reader((option.value or "").splitlines()), []) if option.name == "--gpus" else ():
            if field.startswith(("capabilities=", "driver=", "options=")):
                yield f'"{field}"'
