"""`[idle]`."""

from typing import Any

from gpuvalet.model.idle import IdleRules
from gpuvalet.settings.values import Key

KEYS: dict[str, Key] = {}


def built(fields: dict[str, Any], *, is_set: bool) -> IdleRules:
    return IdleRules(is_set=is_set, **fields)


def shown(rules: IdleRules) -> dict[str, Any]:
    return {}
