"""`[notify]`."""

from typing import Any

from gpuvalet.model.notice import NotifyRules
from gpuvalet.settings.values import Key

KEYS: dict[str, Key] = {}


def built(fields: dict[str, Any]) -> NotifyRules:
    return NotifyRules(**fields)


def shown(rules: NotifyRules) -> dict[str, Any]:
    return {}
