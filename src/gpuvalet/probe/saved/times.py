"""The times that nvidia-smi, `date` and spreadsheets write."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone

from gpuvalet.probe.delimited import number_meanings

EARLIEST, LATEST = 946_684_800, 4_102_444_800  # the years 2000 to 2100
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d{1,9})?))?(?: ?(?P<half>[ap]m))?"
_ZONE = r"(?: ?(?P<zone>z|utc|gmt|[-+]\d\d(?::?\d\d)?))?"
_AS_DATE_PRINTS = rf"(?P<month>{'|'.join(_MONTHS)}) (?P<day>\d\d?) {_CLOCK}{_ZONE}(?: [a-z]{{3,5}})? (?P<year>\d{{4}})"
_FORMS = (
    rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)[t_ ]{_CLOCK}{_ZONE}",
    rf"(?P<year>\d{{4}})(?P<month>\d\d)(?P<day>\d\d)[t_ ]{_CLOCK}{_ZONE}",
    rf"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{{4}}),? {_CLOCK}{_ZONE}",
    # With slashes, only a day past the twelfth tells which comes first.
    rf"(?P<day>1[3-9]|[23]\d)[-/](?P<month>\d\d?)[-/](?P<year>\d{{4}}),? {_CLOCK}{_ZONE}",
    rf"(?P<month>\d\d?)[-/](?P<day>1[3-9]|[23]\d)[-/](?P<year>\d{{4}}),? {_CLOCK}{_ZONE}",
    rf"(?:[a-z]{{3}} )?{_AS_DATE_PRINTS}",
)


def parse_time(text: str) -> float | None:
    """Unix time. A time with no offset is local; one that is ambiguous or absurd is None."""
    text = _tidy(text)
    for number in number_meanings(text, "."):  # seconds since 1970, or thousandths of them and so on
        return next((number / per for per in (1, 1e3, 1e6, 1e9) if EARLIEST <= number / per < LATEST), None)
    return next((_moment(match) for form in _FORMS if (match := re.fullmatch(form, text, re.ASCII))), None)


def find_time(line: str) -> float | None:
    """The time above a table, whatever a logger put before it."""
    match = re.search(_AS_DATE_PRINTS, _tidy(line.rstrip()[-200:]), re.ASCII)
    return _moment(match) if match else None


def elapsed_s(text: str) -> float | None:
    """Seconds from some fixed start: enough to tell rows apart in time, even where the day is not known."""
    if (moment := parse_time(text)) is not None:
        return moment
    if clock := re.search(_CLOCK, _tidy(text), re.ASCII):
        return _seconds_of_day(clock)
    return next(iter(number_meanings(text, ".")), None)


def _tidy(text: str) -> str:
    return " ".join(text[:200].lower().split())


def _moment(match: re.Match[str]) -> float | None:
    month = _MONTHS.index(match["month"]) + 1 if match["month"].isalpha() else int(match["month"])
    try:
        midnight = datetime(int(match["year"]), month, int(match["day"]), tzinfo=_zone(match["zone"]))
        moment = (midnight + timedelta(seconds=_seconds_of_day(match))).timestamp()
    except (ValueError, OverflowError, OSError):
        return None
    is_on_a_clock = int(match["hour"]) < 24 and int(match["minute"]) < 60
    return moment if is_on_a_clock and EARLIEST <= moment < LATEST else None


def _seconds_of_day(clock: re.Match[str]) -> float:
    hour = int(clock["hour"])
    if clock["half"]:
        hour = hour % 12 + (12 if clock["half"] == "pm" else 0)
    return hour * 3600 + int(clock["minute"]) * 60 + float((clock["second"] or "0").replace(",", "."))


def _zone(text: str | None) -> timezone | None:
    if text is None:
        return None
    if text.isalpha():
        return timezone.utc
    offset = timedelta(hours=int(text[1:3]), minutes=int(text[3:].lstrip(":") or 0))
    return timezone(-offset if text[0] == "-" else offset)
