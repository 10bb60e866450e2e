import shlex
from dataclasses import replace

import pytest

from gpuvalet.model.container_command import check, confined
from gpuvalet.model.errors import BadInput
from tests.policy.builders import running

JOB = running(7, [1, 3])
UUIDS = "GPU-0001,GPU-0003"


def rewritten(line, job=JOB):
    return confined(shlex.split(line), job).argv


def values(argv, option):
    return [argv[at + 1] for at, word in enumerate(argv[: argv.index("image")]) if word == option]


@pytest.mark.parametrize(
    "asked",
    ["--gpus all", "--gpus=all", "--gpus 4", "--gpus device=0", """--gpus '"device=0,2"'""", "--gpus all --gpus 1"],
)
def test_whatever_gpus_it_asks_for_it_gets_the_granted_ones(asked):
    argv = rewritten(f"docker run --rm -it -v /a:/b {asked} -eA=1 image train --gpus all")
    assert values(argv, "--gpus") == [f'"device={UUIDS}"']
    assert argv[-4:] == ["image", "train", "--gpus", "all"]
    assert values(argv, "-v") == ["/a:/b"]
    assert {"--rm", "-i", "-t", "A=1", f"gpuvalet.job={JOB.label}"} <= set(argv)


def test_capabilities_are_kept():
    argv = rewritten("""docker run --gpus 'all,"capabilities=compute,video"' image""")
    assert values(argv, "--gpus") == [f'"device={UUIDS}","capabilities=compute,video"']


@pytest.mark.parametrize("line", ["podman run --gpus all", "docker run --device nvidia.com/gpu=all"])
def test_cdi_devices_are_replaced_and_others_kept(line):
    argv = rewritten(f"{line} --device=/dev/fuse image")
    assert values(argv, "--device") == ["/dev/fuse", "nvidia.com/gpu=1", "nvidia.com/gpu=3"]
    assert "--gpus" not in argv


def test_the_nvidia_runtime_is_told_through_its_variable():
    variables = values(rewritten("docker run --runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=all image"), "-e")
    assert [each for each in variables if "VISIBLE" in each] == [f"NVIDIA_VISIBLE_DEVICES={UUIDS}"]


def test_the_hosts_numbers_never_reach_the_container():
    assert not any("CUDA" in word for word in rewritten("docker run --gpus all -e CUDA_VISIBLE_DEVICES image"))
    assert "CUDA_VISIBLE_DEVICES=1" in rewritten("docker run --gpus all -e CUDA_VISIBLE_DEVICES=1 image")
    argv = rewritten("docker run --privileged --gpus all -e CUDA_VISIBLE_DEVICES=0 image")
    assert [word for word in argv if "CUDA" in word] == [f"CUDA_VISIBLE_DEVICES={UUIDS}"]


def test_with_no_grant_it_gets_no_gpu():
    argv = rewritten("docker run --gpus all image", replace(JOB, grants=()))
    assert "--gpus" not in argv
    assert "NVIDIA_VISIBLE_DEVICES=void" in argv


@pytest.mark.parametrize(
    "engine",
    ["sudo -u docker docker", "timeout 1h docker", "/usr/bin/docker -H unix:///s --debug", "env A=1 podman --root=/r"],
)
def test_the_engine_is_asked_later_as_it_was_at_the_start(engine):
    for verb in ("run", "container run"):
        assert confined(shlex.split(f"{engine} {verb} --gpus all image"), JOB).engine == shlex.split(engine)


def test_a_plain_line_of_a_file_is_held_too():
    assert values(confined(["sh", "-c", "docker run --gpus all image"], JOB).argv, "--gpus") == [f'"device={UUIDS}"']


@pytest.mark.parametrize("line", ["python docker run", "docker ps", "docker"])
def test_other_commands_are_left_alone(line):
    assert confined(shlex.split(line), JOB) is None
    assert check(shlex.split(line)) is None


@pytest.mark.parametrize(
    "line",
    [
        "docker run -d image",
        "docker run -itd image",
        "podman run --detach image",
        "sh -c 'cd x && docker run --gpus all y'",
    ],
)
def test_what_would_escape_is_refused(line):
    with pytest.raises(BadInput):
        check(shlex.split(line))


def test_what_may_escape_is_warned_of():
    assert check(shlex.split("docker run --detach=false image -d")) is None
    assert "this one is not" in check(shlex.split("docker compose up"))
    assert "this one is not" in check(shlex.split("strace docker run --gpus all image"))
