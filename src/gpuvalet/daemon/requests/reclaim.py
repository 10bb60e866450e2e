from gpuvalet.daemon.requests.call import Call
from gpuvalet.model.records import Record


def holders(call: Call) -> Record:
    raise NotImplementedError


def end(call: Call) -> Record:
    raise NotImplementedError


def keep(call: Call) -> Record:
    raise NotImplementedError


def owner_of_processes(call: Call) -> None:
    raise NotImplementedError


def owner_of_kept(call: Call) -> None:
    raise NotImplementedError
