"""A report as one page that needs nothing else: no script, no font, no network."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from gpuvalet.model.report import GpuUsage, Point, Report
from gpuvalet.model.units import format_memory
from gpuvalet.views import charts
from gpuvalet.views import report_facts as facts
from gpuvalet.views.charts import escaped

_COLOURS = "#3b75c4 #e08a2e #3f9e6b #c9524f #8a6bc0 #35a3b5 #c864a5 #a39a2c #8c6446 #5c6f8a".split()
_STYLE = """
:root{color-scheme:light dark;--ink:#1d2330;--soft:#5d6675;--ground:#eceff4;--page:#fff;--curve:#3b75c4}
@media screen and (prefers-color-scheme:dark){:root{--ink:#e6e9ef;--soft:#9aa3b2;--ground:#272d38;--page:#161a21;
--curve:#6aa1e8}}
body{font:15px/1.5 system-ui,sans-serif;color:var(--ink);background:var(--page);max-width:960px;margin:2rem auto;
padding:0 1rem;print-color-adjust:exact}
h1{font-size:1.6rem;margin:0;overflow-wrap:anywhere}h2{font-size:1.05rem;margin:2rem 0 .5rem}
section{break-inside:avoid}.soft,th{color:var(--soft)}.lead{font-size:1.15rem}p.soft{margin:.2rem 0;font-size:.9rem}
.chart,.table{overflow-x:auto}svg{width:100%;min-width:640px;display:block}text{font-size:12px;fill:var(--soft)}
.ground{fill:var(--ground)}.curve,.heat{fill:var(--curve)}.grid{stroke:var(--soft);stroke-opacity:.2}
table{border-collapse:collapse;width:100%;font-variant-numeric:tabular-nums}th{font-size:.75rem;font-weight:600}
td,th{padding:.3rem .6rem;text-align:right;white-space:nowrap;border-bottom:1px solid var(--ground)}
td:first-child,th:first-child{text-align:left;padding-left:0;white-space:normal;overflow-wrap:anywhere;min-width:6em}
.legend span{display:inline-block;margin-right:1rem}.legend i{display:inline-block;width:.8em;height:.8em;
margin-right:.35em;border-radius:2px}.other{fill:#a8afba;background:#a8afba}
"""


def render(report: Report) -> str:
    colours = "".join(f".c{at}{{fill:{colour};background:{colour}}}" for at, colour in enumerate(_COLOURS))
    title = f"GPU usage: {escaped(report.title)}"
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{title}</title><style>{_STYLE}{colours}</style>"
    )
    models = Counter(gpu.name for gpu in report.gpus if gpu.name)
    about = " · ".join([facts.period(report), *(f"{count} × {name}" for name, count in models.items())])
    lines = [
        head,
        f'<h1>{title}</h1><p class="soft">{escaped(about)}</p><p class="lead">{escaped(facts.headline(report))}</p>',
        *(f"<section><h2>{heading}</h2>{body}</section>" for heading, body in sections(report) if body),
    ]
    return "\n".join(lines) + "\n</html>\n"


def sections(report: Report) -> Iterator[tuple[str, str]]:
    gpus = [gpu for gpu in report.gpus if gpu.points]
    axis = charts.Axis(facts.extent(report), has_times=report.since is not None)

    def curves(
        title: str,
        value: Callable[[Point], float | None],
        least_top: Callable[[GpuUsage], float],
        shown: Callable[[float], str],
    ) -> tuple[str, str]:
        def top(gpu: GpuUsage) -> float:
            return max([least_top(gpu), *filter(None, map(value, gpu.points))])

        is_known = any(value(point) is not None for gpu in gpus for point in gpu.points)
        return title, charts.curves(title, gpus, axis, value, top, shown) if is_known else ""

    yield "Who held each GPU", _timeline(gpus, axis)
    yield "People", _table(facts.user_columns(report))
    yield "Held, and doing nothing", _table(facts.waste_columns(report))
    yield "Services", _table(facts.service_columns(report))
    yield "GPUs", _table(facts.gpu_columns(report))
    yield curves("Utilisation", lambda point: point.utilization_pct, lambda _: 100, "{:.0f}%".format)
    yield curves("Memory", lambda point: point.memory_used_mib, lambda gpu: gpu.memory_total_mib or 0, format_memory)
    yield curves("Temperature", lambda point: point.temperature_c, lambda _: 100, "{:.0f} °C".format)
    if busiest := facts.busiest_sentence(report):
        yield "Utilisation through the week", f'{charts.week(report.by_hour)}<p class="soft">{busiest}</p>'
    terms = (
        "Hours are GPU-hours. A GPU is held while work has memory on it or a grant of it, used while that work "
        "computes, and idle while it is held and does not. Time that was not recorded is blank."
    )
    yield "Notes", "".join(f'<p class="soft">{escaped(note)}</p>' for note in (*report.notes, terms))


def _timeline(gpus: Sequence[GpuUsage], axis: charts.Axis) -> str:
    totals: dict[str, float] = {}
    for point in (point for gpu in gpus for point in gpu.points):
        for who, share in point.holders:
            totals[who] = totals.get(who, 0) + share * point.span_s
    if not totals:
        return ""
    classes = {who: f"c{at}" for at, who in enumerate(sorted(totals, key=lambda who: -totals[who])[: len(_COLOURS)])}
    named = {**classes, **({f"{len(totals) - len(classes)} more": charts.OTHERS} if len(totals) > len(classes) else {})}
    legend = "".join(f'<span><i class="{kind}"></i>{escaped(who)}</span>' for who, kind in named.items())
    return f'{charts.timeline(gpus, axis, classes)}<p class="legend">{legend}</p>'


def _table(columns: Sequence[facts.Column]) -> str:
    if not columns:
        return ""
    head = "".join(f"<th>{heading}</th>" for heading, _ in columns)
    rows = (
        "".join(f"<td>{escaped(cell)}</td>" for cell in row)
        for row in zip(*(cells for _, cells in columns), strict=True)
    )
    return f'<div class="table"><table><tr>{head}</tr>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'
