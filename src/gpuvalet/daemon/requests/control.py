"""Requests about the daemon itself."""

import os

from gpuvalet import __version__
from gpuvalet.daemon.requests.call import Call
from gpuvalet.model.records import Record


def ping(call: Call) -> Record:
    daemon = call.daemon
    return {
        "pid": os.getpid(),
        "version": __version__,
        "mode": "shared" if daemon.shared else "personal",
        "running": len(daemon.ledger.running),
        "queued": len(daemon.ledger.queued),
        "paused": daemon.ledger.paused,
        "services_away": daemon.steward.away,
        "config_error": daemon.config_problem and str(daemon.config_problem),
    }


def stay(call: Call) -> Record:
    call.daemon.stays = True
    return ping(call)


def stop(call: Call) -> Record:
    call.daemon.is_leaving = True
    return ping(call)


def pause(call: Call) -> Record:
    call.daemon.ledger.set_paused(call.get("paused", True), call.caller.uid)
    return ping(call)
