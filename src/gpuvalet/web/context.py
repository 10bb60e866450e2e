from dataclasses import dataclass

from gpuvalet.model.finding import Finding
from gpuvalet.web.feed import Feed
from gpuvalet.web.fields import Fields
from gpuvalet.web.findings import Studies, findings_for
from gpuvalet.web.machine import Sight, sight_of
from gpuvalet.web.view import Study
from gpuvalet.web.visitor import FRESH_S, Visitor


@dataclass(frozen=True)
class Context:
    """One request as its handler sees it."""

    visitor: Visitor
    fields: Fields
    feed: Feed
    studies: Studies

    async def sight(self) -> Sight:
        return await sight_of(self.feed, self.visitor)

    async def findings(self, sight: Sight, study: Study) -> list[Finding]:
        memo, key = self.visitor.memo, (self.visitor.session, "findings", id(study), sight.veil and sight.veil.level)
        return await memo.get(key, FRESH_S, lambda: memo.run(lambda: findings_for(sight, study)))
