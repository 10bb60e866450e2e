"""Each person's requests wait apart, and the strangers' together, so that one visitor's flood shuts out nobody else."""

from collections import deque

from gpuvalet.daemon.sessions import MOST_A_USER
from gpuvalet.web.memo import Memo


class Lanes:
    """A session serves only the server that redeemed it, so one that was not noted here counts as a stranger's."""

    def __init__(self) -> None:
        self.strangers, self.signing_in = Memo(), Memo()
        self._people: dict[str, tuple[Memo, deque[str]]] = {}
        self._by_session: dict[str, Memo] = {}

    def of(self, session: str) -> Memo:
        return self._by_session.get(session, self.strangers)

    def note(self, session: str, name: str) -> None:
        memo, sessions = self._people.get(name) or self._people.setdefault(name, (Memo(), deque()))
        sessions.append(session)
        self._by_session[session] = memo
        if len(sessions) > MOST_A_USER:
            del self._by_session[sessions.popleft()]
