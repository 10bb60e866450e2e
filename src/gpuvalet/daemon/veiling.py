"""Every reply to somebody who is not an admin passes through here when `privacy` is set."""

from gpuvalet.daemon.server import AGAIN, Replies
from gpuvalet.model.errors import Failure
from gpuvalet.model.records import Record
from gpuvalet.policy.privacy import USERS, Veil


def veiled(replies: Replies, request: Record, veil: Veil) -> Replies:
    # What a filter finds would tell as much as the name.
    if veil.level == USERS and request.get("user") not in (None, "", veil.viewer):
        raise Failure("on this machine only an admin may ask about another user.", "That is the `privacy` setting.")
    try:
        while True:
            reply = next(replies)
            yield reply if reply is None or reply is AGAIN else _found(veil.reply(reply), request)
    except StopIteration as end:
        return _found(veil.reply(end.value), request)
    except Failure as failure:
        raise Failure(veil.text(failure.cause), veil.text(failure.advice), failure.exit_code) from None
    finally:
        replies.close()


def _found(reply: Record, request: Record) -> Record:
    """A search of the events finds only what can be seen."""
    if (wanted := request.get("target")) and "events" in reply:
        reply["events"] = [each for each in reply["events"] if wanted.lower() in (each["target"] or "").lower()]
    return reply
