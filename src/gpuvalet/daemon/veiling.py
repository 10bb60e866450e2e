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
            yield reply if reply is None or reply is AGAIN else veil.reply(reply)
    except StopIteration as end:
        return dict(veil.reply(end.value))
    except Failure as failure:
        raise Failure(veil.text(failure.cause), veil.text(failure.advice), failure.exit_code) from None
    finally:
        replies.close()
