"""Who a uid is, and what the configuration grants them."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import time
from dataclasses import dataclass

from gpuvalet.daemon.rations import Rations
from gpuvalet.daemon.sessions import Sessions
from gpuvalet.model.config import Config, Limits
from gpuvalet.policy.scheduling.limits import is_admin, limits_for
from gpuvalet.probe import host

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuvalet.policy.privacy import Veil

_MOST_WORDS = _MOST_ACCOUNTS = 10_000
_REMEMBER_S = 30  # the user database may be across a network


@dataclass(frozen=True)
class Account:
    uid: int
    user: str
    groups: frozenset[str]

    def is_admin(self, config: Config) -> bool:
        return self is not STRANGER and (self.uid in (0, os.geteuid()) or is_admin(config, self.user, self.groups))

    def limits(self, config: Config) -> Limits:
        return limits_for(config, self.user, self.groups)


STRANGER = Account(-1, "", frozenset())  # a visitor of the web page who has not signed in, and owns nothing


class Accounts:
    def __init__(self) -> None:
        self.sessions, self.rations = Sessions(host.uptime_s), Rations()
        self._known: dict[int, tuple[float, Account]] = {}
        self._words: dict[str, bool] = {}  # whether each is a user's name
        self._words_until = 0.0

    def of(self, uid: int) -> Account:
        if uid not in self._known or time.monotonic() > self._known[uid][0]:
            if len(self._known) >= _MOST_ACCOUNTS:  # a request can name any number as a uid
                self._known.clear()
            self._known[uid] = time.monotonic() + _REMEMBER_S, _look_up(uid)
        return self._known[uid][1]

    def veil_for(self, uid: int, config: Config) -> Veil | None:
        """None for somebody who sees everything."""
        if config.privacy == "none" or (account := self.of(uid)).is_admin(config):
            return None
        from gpuvalet.policy.privacy import Veil

        return Veil(config.privacy, account.user, self._is_user)

    def told(self, uid: int, text: str, config: Config, *, begins_with_own: bool = False) -> str:
        """The text as that user may read it."""
        veil = self.veil_for(uid, config)
        return veil.text(text, begins_with_own=begins_with_own) if veil else text

    def _is_user(self, word: str) -> bool:
        if time.monotonic() > self._words_until or len(self._words) > _MOST_WORDS:
            self._words, self._words_until = {}, time.monotonic() + _REMEMBER_S
        if word not in self._words:
            self._words[word] = is_known(word) and not word.startswith("@")
        return self._words[word]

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
    if uid == STRANGER.uid:
        return STRANGER
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return Account(uid, str(uid), frozenset())
    groups = set()
    for gid in os.getgrouplist(entry.pw_name, entry.pw_gid):
        with contextlib.suppress(KeyError):
            groups.add(grp.getgrgid(gid).gr_name)
    return Account(uid, entry.pw_name, frozenset(groups))
