"""Where the services stand, kept as one fact."""

from collections.abc import Iterable
from dataclasses import replace
from sqlite3 import Connection

from gpuvalet.model.records import Record, standing_from, to_record
from gpuvalet.model.service import ASIDE, FAILED, Standing
from gpuvalet.store import journal

_FACT = "services"


def load(database: Connection, boot_id: str) -> dict[str, Standing]:
    stored = journal.fact(database, _FACT, {"boot_id": boot_id, "standings": []})
    standings = list(map(standing_from, stored["standings"]))
    if stored["boot_id"] != boot_id:
        standings = list(map(_after_reboot, standings))
    return {standing.name: standing for standing in standings}


def as_facts(standings: Iterable[Standing], boot_id: str) -> Record:
    return {_FACT: {"boot_id": boot_id, "standings": list(map(to_record, standings))}}


def _after_reboot(standing: Standing) -> Standing:
    """Its PIDs name other processes now, and its starts may have failed only because the machine was going down."""
    state = ASIDE if standing.state == FAILED else standing.state
    return replace(standing, state=state, processes=(), kin=(), strangers=(), failures=0)
