from gpuvalet.daemon.requests.call import Call
from gpuvalet.model.records import Record


def list_events(call: Call) -> Record:
    raise NotImplementedError


def own_notifications(call: Call) -> Record:
    raise NotImplementedError
