"""`gpu report --from`: the report on logs of nvidia-smi, or their samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpuvalet.model.report import Report

SAMPLE_COLUMNS = tuple(
    "time index uuid name utilization_pct memory_used_mib memory_total_mib temperature_c power_w".split()
)


def of_logs(paths: Sequence[str], columns: str | None, since: float | None, until: float | None) -> Report:
    raise NotImplementedError


def samples(
    paths: Sequence[str], columns: str | None, since: float | None, until: float | None
) -> Iterator[dict[str, object]]:
    raise NotImplementedError
