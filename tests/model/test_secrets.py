import shlex

import pytest

from gpuvalet.model.secrets import mask

SECRET = "s3cr3tvalue"
WITH_A_SECRET = [
    "--token {}",
    "--hf-token={}",
    "--hf_token {}",
    "--api-key {}",
    "--apiKey={}",
    "--key {}",
    "--password {}",
    "--db-pass {}",
    "--client-secret {}",
    "--ServerApp.token={}",
    "--Session.key={}",
    "HF_TOKEN={}",
    "OPENAI_API_KEY={}",
    "AWS_SECRET_ACCESS_KEY={}",
    "SERVICE_KEY={}",
    "PGPASSWORD={}",
    "+logger.api_key={}",
    "--env=HF_TOKEN={}",
    "postgres://owner:{}@db/runs",
    "redis://:{}@cache",
    "https://example.org/data?token={}&page=2",
]


@pytest.mark.parametrize("words", WITH_A_SECRET)
def test_a_secret_is_masked_and_the_rest_kept(words):
    line = f"python train.py {words} --lr 1"
    shown = " ".join(mask(line.format(SECRET).split()))
    assert shown == line.format("***")


@pytest.mark.parametrize("words", WITH_A_SECRET)
def test_a_secret_is_masked_inside_a_shells_command(words):
    line = f"env {words} python train.py"
    assert mask(["sh", "-c", line.format(SECRET)]) == ("sh", "-c", line.format("***"))


@pytest.mark.parametrize(
    "word",
    [
        f"Authorization: Bearer {SECRET}",
        f'{{"api_key": "first {SECRET}"}}',
        f"--password=first {SECRET}",
        f"run --password 'first {SECRET}'",
        f"https://owner:first@{SECRET}@example.org/",
        f"https://{SECRET * 2}@example.org/repo",
        f'--Session.key=b"{SECRET}"',
        f"hf_{SECRET * 3}",
        f"sk-{SECRET * 2}",
        f"ghp_{SECRET * 2}",
    ],
)
def test_no_part_of_a_secret_is_left(word):
    assert SECRET not in mask(["run", word])[1]


@pytest.mark.parametrize(
    "words",
    [
        "--max-tokens 100",
        "--max_new_tokens=100",
        "--tokenizer x",
        "--tokenizer=gpt2",
        "--token-file path",
        "--token --verbose",
        "--keys a,b",
        "--monkey banana",
        "--keep-last 3",
        "--passes 3",
        "--bypass cache",
        "--author owner",
        "TOKENIZERS_PARALLELISM=false",
        "token data.txt",
        "hf_model task-with-a-rather-long-name",
        "http://127.0.0.1:8000/health",
        "ssh://git@example.org:22/repo",
    ],
)
def test_what_only_looks_like_a_secret_stays(words):
    for argv in (("run", *shlex.split(words)), ("sh", "-c", f"run {words}")):
        assert mask(argv) == argv


@pytest.mark.parametrize(
    "piece", ["a", "-", " ", "-a ", "token", 'token="', "://a", "://a:", "https://", "hf_", "bearer "]
)
def test_a_huge_word_does_not_stall_masking(piece):
    # Far longer than the 16 KiB that are read of a command, so that quadratic time would hit the suite's timeout.
    word = piece * (100_000 // len(piece))
    assert SECRET not in mask(["run", f"{word}/ --api-key={SECRET}"])[1]
