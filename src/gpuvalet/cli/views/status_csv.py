"""Status as CSV: a row for each process, and one for each GPU that has none."""

import csv
import io

from gpuvalet.cli.views.status import Status
from gpuvalet.cli.views.status_json import device_fields, process_fields
from gpuvalet.cli.views.times import iso
from gpuvalet.model.text import printable

COLUMNS = (
    "time", "host", "index", "uuid", "name", "state", "error", "memory_used_mib", "memory_total_mib",
    "memory_free_mib", "unattributed_mib", "utilization_pct", "temperature_c", "power_w",
    "pid", "user", "command", "memory_mib", "age_s", "type", "mig", "container", "unit", "notebook", "job",
)  # fmt: skip


def render(status: Status, *, with_header: bool) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if with_header:
        writer.writerow(COLUMNS)
    for gpu in status.gpus:
        shared = {"time": iso(status.snapshot.time), "host": status.snapshot.host, **device_fields(status, gpu)}
        for own in [process_fields(process) for process in status.processes(gpu)] or [{}]:
            fields = shared | own
            writer.writerow(cell(fields.get(column)) for column in COLUMNS)
    return text.getvalue()


def cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # or a spreadsheet would run it
