"""Who a uid is, and what the configuration grants them."""

import contextlib
import grp
import os
import pwd
import time
from dataclasses import dataclass

from gpuvalet.model.config import Config, Limits
from gpuvalet.policy.limits import is_admin, limits_for

_REMEMBER_S = 30  # the user database may be across a network


@dataclass(frozen=True)
class Account:
    uid: int
    user: str
    groups: frozenset[str]

    def is_admin(self, config: Config) -> bool:
        return self.uid in (0, os.geteuid()) or is_admin(config, self.user, self.groups)

    def limits(self, config: Config) -> Limits:
        return limits_for(config, self.user, self.groups)


class Accounts:
    def __init__(self) -> None:
        self._known: dict[int, tuple[float, Account]] = {}

    def of(self, uid: int) -> Account:
        if uid not in self._known or time.monotonic() > self._known[uid][0]:
            self._known[uid] = time.monotonic() + _REMEMBER_S, _look_up(uid)
        return self._known[uid][1]

    def named(self, user: str) -> Account | None:
        try:
            return self.of(pwd.getpwnam(user).pw_uid)
        except (KeyError, ValueError):
            return None


def is_known(name: str) -> bool:
    """Whether there is such a user, or for `@name`, such a group."""
    try:
        return bool(grp.getgrnam(name[1:]) if name.startswith("@") else pwd.getpwnam(name))
    except (KeyError, ValueError):
        return False


def _look_up(uid: int) -> Account:
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return Account(uid, str(uid), frozenset())
    groups = set()
    for gid in os.getgrouplist(entry.pw_name, entry.pw_gid):
        with contextlib.suppress(KeyError):
            groups.add(grp.getgrgid(gid).gr_name)
    return Account(uid, entry.pw_name, frozenset(groups))
