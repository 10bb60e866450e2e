"""A short-lived process that takes one message to one Apprise URL, with the rights of that URL's owner.

The order comes on standard input. The answer is an exit code and no text, since errors tend to quote the URL.
"""

import json
import os
import pwd
import re
import signal
import sys
from typing import Any

DELIVERED, FAILED, NO_ACCOUNT, NO_APPRISE, BAD_URL, UNREACHABLE, DENIED, NOT_FOUND, REJECTED = 0, *range(10, 18)
FAILURES = {
    FAILED: "Apprise could not deliver it",
    NO_ACCOUNT: "its owner has no account to send it from",
    NO_APPRISE: "Apprise cannot be loaded",
    BAD_URL: "Apprise does not understand the URL",
    UNREACHABLE: "the server cannot be reached, or does not answer",
    DENIED: "the server refused the credentials",
    NOT_FOUND: "the server does not know that address",
    REJECTED: "the server answered with an error",
}

# Chat services act on these even in plain text: @everyone, <!channel>, <@123>, <URL|label>, [label](URL).
_ACTIVE = re.compile(r"(?i)(?<!\w)@(?=\S)|@(?=everyone|here|channel|all|room)|<(?=\S)|\](?=\()")


def main() -> None:
    order = json.load(sys.stdin)
    signal.alarm(order["timeout_s"] + 1)  # the daemon may be gone by then
    os.chdir("/")
    os.nice(5)
    try:
        _become(order["uid"])
    except (KeyError, OSError):
        os._exit(NO_ACCOUNT)
    os._exit(_deliver(order))  # without waiting for any thread of Apprise's


def defused(text: str) -> str:
    """It reads the same, but mentions nobody and hides no link."""
    return _ACTIVE.sub("\\g<0>\u200b", text)


def _become(uid: int) -> None:
    if uid == os.geteuid():
        return
    entry = pwd.getpwuid(uid)
    os.initgroups(entry.pw_name, entry.pw_gid)
    os.setresgid(entry.pw_gid, entry.pw_gid, entry.pw_gid)
    os.setresuid(uid, uid, uid)
    os.environ.update(HOME=entry.pw_dir, USER=entry.pw_name, LOGNAME=entry.pw_name)


def _deliver(order: dict[str, Any]) -> int:
    import io
    import logging

    try:
        import apprise
    except (ImportError, OSError):
        return NO_APPRISE
    complaints = io.StringIO()
    logging.getLogger("apprise").addHandler(logging.StreamHandler(complaints))
    # One URL is one service: given to `add`, a list in it would be split.
    service = apprise.Apprise.instantiate(order["url"], apprise.AppriseAsset(app_id="gpuvalet", async_mode=False))
    if service is None:
        return BAD_URL
    # Declared as text, it is escaped for the services that take HTML or Markdown.
    if apprise.Apprise(service).notify(defused(order["body"]), order["title"], order["type"], body_format="text"):
        return DELIVERED
    if status := re.search(r"error=(\d{3})", complaints.getvalue()):
        return {"401": DENIED, "403": DENIED, "404": NOT_FOUND}.get(status[1], REJECTED)
    return UNREACHABLE if "connection error" in complaints.getvalue().lower() else FAILED
