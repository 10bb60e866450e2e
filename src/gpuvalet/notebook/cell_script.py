"""The cell of `%%gpu_submit` as a file that can run by itself."""

from __future__ import annotations

import builtins
import hashlib
import symtable
from collections.abc import Collection, Iterator

from gpuvalet.api.errors import Error
from gpuvalet.model.units import listed


def check(python: str, notebook_names: Collection[str]) -> None:
    """Better found out now than after a wait in the queue."""
    try:
        top = symtable.symtable(python, "the cell", "exec")
    except SyntaxError as error:
        raise Error(f"line {error.lineno} of the cell: {error.msg}.") from None
    symbols = list(_globals(top))
    made = {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    missing = {each.get_name() for each in symbols} - made - {*vars(builtins), "get_ipython", "__file__"}
    if (borrowed := sorted(missing.intersection(notebook_names))) and "import *" not in python:
        raise Error(
            f"the cell uses {listed(borrowed[:8])} from this notebook, but a job starts afresh. "
            "Import or define all that it needs in the cell, or submit the whole notebook with `gpu submit`."
        )


def save(cell: str, ending: str) -> str:
    """In the current folder, so that it imports what the notebook can. Editing the cell never changes a queued job."""
    data = cell.encode(errors="backslashreplace")
    path = f"gpu-cell-{hashlib.sha256(data).hexdigest()[:8]}{ending}"
    try:
        with open(path, "a+b") as file:
            file.seek(0)
            if (present := file.read()) and present != data:
                raise Error(f"{path} has been edited. Submit that file, or rename it.")
            file.write(data[len(present) :])
    except OSError as error:
        raise Error(f"the cell cannot be saved as {path}: {error.strerror}.") from None
    return path


def _globals(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from (each for each in table.get_symbols() if each.is_global())
    for child in table.get_children():
        yield from _globals(child)
