"""The moment that --since or --until names."""

import re
import time

from gpuvalet.client.moments import dated
from gpuvalet.model.errors import BadInput
from gpuvalet.model.units import parse_duration


def parse_past(text: str, now: float | None = None) -> float:
    """A length of time means that long ago, a day its beginning, and a time of day alone the last such time."""
    from datetime import datetime, timedelta

    now = time.time() if now is None else now
    words = text.strip().lower()
    if words == "now":
        return now
    if ago := re.fullmatch(r"([\d.]+(?: ?[dhms][\d. dhms]*?)?)(?: ago)?", words):
        return now - parse_duration(ago[1])
    found = re.fullmatch(r"(today|yesterday)? *(?:([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d))?)?", words, re.ASCII)
    if words and found:
        hour, minute, second = (int(part or 0) for part in found.groups()[1:])
        then = datetime.fromtimestamp(now).replace(hour=hour, minute=minute, second=second, microsecond=0)
        is_yesterday = found[1] == "yesterday" or (not found[1] and then.timestamp() > now)
        return (then - timedelta(days=is_yesterday)).timestamp()
    if (moment := dated(words)) is None:
        raise BadInput(f"{text!r} is not a time.", "Write it like 2h, 14:30, yesterday or '2030-01-31 08:00'.")
    return moment
