import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvalet.model.errors import BadInput
from gpuvalet.model.units import (
    format_duration,
    format_exact_duration,
    format_memory,
    listed,
    parse_duration,
    parse_gpu_ids,
    parse_memory,
    parse_size,
    plural,
)


@pytest.mark.parametrize(
    ("text", "mib"),
    [("8G", 8192), ("8GB", 8192), ("8GiB", 8192), (" 8 g ", 8192), ("7.5g", 7680), ("8000M", 8000), ("1T", 2**20)],
)
def test_every_size_is_binary(text, mib):
    assert (parse_memory(text), parse_size(text)) == ((mib, None), mib)


def test_a_part_of_a_mib_is_rounded_up():
    assert parse_size(".1G") == 103


def test_a_percentage_is_a_size_only_for_a_gpu():
    assert parse_memory("25%") == (None, 25)
    with pytest.raises(BadInput, match="not a size"):
        parse_size("25%")


@pytest.mark.parametrize("text", ["", "G", "0G", "-1G", "1e3M", "nanG", "8X", "8G8", "0%", "101%", "9999T", "1k", "٨G"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(BadInput):
        parse_memory(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1h 30m", 5400), ("1.5H", 5400), ("2d", 172800), ("250ms", 0.25)],
)
def test_a_time_is_read_in_its_units(text, seconds):
    assert parse_duration(text) == seconds


def test_a_time_may_be_written_as_on_a_clock():
    assert (parse_duration("01:30:00"), parse_duration("100:00:01")) == (5400, 360001)


@pytest.mark.parametrize("text", ["", "h", "-5m", "1h30", "10:00", "1:60:00", "1w", "infs", "9" * 400 + "s"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(BadInput, match="not a time"):
        parse_duration(text)


@pytest.mark.parametrize(("parse", "advice"), [(parse_memory, "8G or 8M"), (parse_duration, "8s, 8m or 8h")])
def test_a_bare_number_is_asked_for_its_unit(parse, advice):
    with pytest.raises(BadInput) as caught:
        parse("8")
    assert (str(caught.value), caught.value.exit_code) == (f"'8' needs a unit. Write {advice}.", 2)


@pytest.mark.parametrize(
    ("text", "names"),
    [("2,0", ("2", "0")), ("0, 2-4", ("0", "2", "3", "4")), ("07", ("7",)), ("GPU-ab,MIG-c/1", ("GPU-ab", "MIG-c/1"))],
)
def test_a_list_of_gpus_keeps_its_order(text, names):
    assert parse_gpu_ids(text) == names


@pytest.mark.parametrize("text", ["", "0,", "0 1", "-1", "3-1", "all", "GPU-", "0,0", "0-2,1", "1,01"])
def test_what_does_not_name_each_gpu_once_is_refused(text):
    with pytest.raises(BadInput):
        parse_gpu_ids(text)


def test_memory_reads_in_the_unit_that_suits_it():
    assert [format_memory(mib) for mib in (None, 0, 512, 1024, 24260)] == ["?", "0 MiB", "512 MiB", "1 GiB", "23.7 GiB"]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(None, "?"), (-5, "0s"), (59.9, "59s"), (150, "2m"), (3600, "1h"), (8040, "2h 14m"), (248400, "2d 21h")],
)
def test_an_age_is_rounded_down_and_never_negative(seconds, text):
    assert format_duration(seconds) == text


@given(st.floats(-1e9, 9999 * 86400))
def test_an_age_fits_seven_columns(seconds):
    assert len(format_duration(seconds)) <= 7


def test_a_time_that_somebody_gave_is_shown_exactly():
    assert [format_exact_duration(seconds) for seconds in (0, 0.5, 90, 14400)] == ["0s", "0.5s", "1m 30s", "4h"]


@given(st.integers(0, 10**11))
def test_an_exact_time_can_be_typed_back(ms):
    assert parse_duration(format_exact_duration(ms / 1000)) == pytest.approx(ms / 1000, abs=1e-4)


def test_counts_and_lists_read_as_english():
    assert [plural(1, "GPU"), plural(0, "job"), plural(2, "process")] == ["1 GPU", "0 jobs", "2 processes"]
    assert [plural(1.0, "core"), plural(0.5, "core"), plural(10**7, "job")] == ["1 core", "0.5 cores", "10000000 jobs"]
    assert [listed("a"), listed("ab"), listed("abc")] == ["a", "a and b", "a, b and c"]
