"""Charts as inline SVG, on one time axis.

They are drawn here and not by a plotting library because the copy of gpuvalet that a shared machine runs can carry
no compiled module, and the page has to work with no script.
"""

import html
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby

from gpuvalet.model.report import GpuUsage, Point
from gpuvalet.model.text import printable
from gpuvalet.views.report_facts import DAYS, label

_WIDTH, _LEFT, _RIGHT = 960, 62, 78
_ROW, _CURVE, _GAP, _AXIS = 22, 46, 8, 22
_TICK_STEPS_S = (1, 5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 86400, 2 * 86400, 7 * 86400, 30 * 86400, 60 * 86400)
_MOST_TICKS = 8
OTHERS = "other"


def escaped(text: str) -> str:
    return html.escape(printable(text))


class Axis:
    def __init__(self, span: tuple[float, float], *, has_times: bool) -> None:
        self._start, self._end, self._has_times = *span, has_times

    def x(self, moment: float) -> float:
        return round(_LEFT + (moment - self._start) / (self._end - self._start) * (_WIDTH - _LEFT - _RIGHT), 1)

    def name(self, moment: float, form: str = "%b %d %H:%M") -> str:
        return time.strftime(form, time.localtime(moment)) if self._has_times else f"{moment:,.0f}"

    def around(self, title: str, height: float, body: Iterator[str]) -> str:
        length = self._end - self._start
        step = next((each for each in _TICK_STEPS_S if length / each <= _MOST_TICKS), length / _MOST_TICKS)
        form = "%H:%M:%S" if step < 60 else "%b %d" if step >= 86400 else "%a %H:%M" if length > 86400 else "%H:%M"
        offset = time.localtime(self._start).tm_gmtoff if self._has_times else 0
        first = self._start + (-(self._start + offset)) % min(step, 86400)
        ticks = []
        for moment in (first + count * step for count in range(int((self._end - first) // step) + 1)):
            x, named = self.x(moment), moment + 7200 * (step >= 86400)  # past midnight, also after a change of clocks
            ticks.append(f'<path class="grid" d="M{x} 0V{height}"/>')
            ticks.append(f'<text x="{x}" y="{height + 15}" text-anchor="middle">{self.name(named, form)}</text>')
        return _svg(title, height + _AXIS, [*body, *ticks])


def timeline(gpus: Sequence[GpuUsage], axis: Axis, classes: Mapping[str, str]) -> str:
    """Those who share a GPU are stacked. What was watched and held by nobody is the pale ground."""

    def rows() -> Iterator[str]:
        for row, gpu in enumerate(gpus):
            top = row * (_ROW + _GAP)
            yield _row_name(gpu, top + _ROW / 2)
            for run in _unbroken(gpu.points, lambda _: 0):
                yield _box("ground", axis, run, top, _ROW)
                for holders, alike in groupby(
                    run, lambda point: [(who, round(share, 1)) for who, share in point.holders]
                ):
                    points, bottom = list(alike), float(top + _ROW)
                    when = f"{axis.name(points[0].start)} to {axis.name(points[-1].start + points[-1].span_s)}"
                    for who, share in holders:
                        if (height := min(_ROW * share, bottom - top)) > 0:
                            bottom -= height
                            yield _box(classes.get(who, OTHERS), axis, points, bottom, height, f"{who}, {when}")

    return axis.around("Who held each GPU", len(gpus) * (_ROW + _GAP) - _GAP, rows())


def curves(
    title: str,
    gpus: Sequence[GpuUsage],
    axis: Axis,
    value: Callable[[Point], float | None],
    top_of: Callable[[GpuUsage], float],
    shown: Callable[[float], str],
) -> str:
    """A small chart for each GPU, from zero to `top_of`. A gap stays empty."""

    def rows() -> Iterator[str]:
        for row, gpu in enumerate(gpus):
            top, most = row * (_CURVE + _GAP), top_of(gpu) or 1
            yield _row_name(gpu, top + _CURVE / 2)
            yield f'<text x="{_WIDTH - _RIGHT + 6}" y="{top + 10}">{shown(most)}</text>'
            for run in _unbroken(gpu.points, value):
                yield _box("ground", axis, run, top, _CURVE)
                steps = "".join(
                    f"V{top + _CURVE * (1 - min((value(each) or 0) / most, 1)):.1f}H{axis.x(each.start + each.span_s)}"
                    for each in run
                )
                yield f'<path class="curve" d="M{axis.x(run[0].start)} {top + _CURVE}{steps}V{top + _CURVE}Z"/>'

    return axis.around(title, len(gpus) * (_CURVE + _GAP) - _GAP, rows())


def week(by_hour: Sequence[float | None]) -> str:
    step = (_WIDTH - _LEFT - _RIGHT) / 24
    parts = [
        f'<text x="{_LEFT - 8}" y="{row * _ROW + 15}" text-anchor="end">{day}</text>' for row, day in enumerate(DAYS)
    ]
    parts += [
        f'<text x="{_LEFT + hour * step:.0f}" y="{7 * _ROW + 13}">{hour:02}:00</text>' for hour in range(0, 24, 3)
    ]
    for at, load in enumerate(by_hour):
        if load is not None:
            place = f'x="{_LEFT + at % 24 * step:.1f}" y="{at // 24 * _ROW}" width="{step - 2:.1f}" height="{_ROW - 2}"'
            tip = f"<title>{DAYS[at // 24]} {at % 24:02}:00, {load:.0f}%</title>"
            parts.append(
                f'<rect class="ground" {place}/><rect class="heat" {place} opacity="{load / 100:.2f}">{tip}</rect>'
            )
    return _svg("Mean utilisation by hour of the week", 7 * _ROW + _AXIS, parts)


def _unbroken(points: Sequence[Point], value: Callable[[Point], float | None]) -> list[list[Point]]:
    runs: list[list[Point]] = []
    for point in points:
        if value(point) is not None:
            last = runs[-1][-1] if runs else None
            if last and point.start <= last.start + 1.5 * last.span_s:
                runs[-1].append(point)
            else:
                runs.append([point])
    return runs


def _box(kind: str, axis: Axis, points: Sequence[Point], top: float, height: float, tip: str = "") -> str:
    left, right = axis.x(points[0].start), axis.x(points[-1].start + points[-1].span_s)
    place = f'x="{left}" y="{top:.1f}" width="{max(right - left, 0.5):.1f}" height="{height:.1f}"'
    return f'<rect class="{kind}" {place}>{tip and f"<title>{escaped(tip)}</title>"}</rect>'


def _row_name(gpu: GpuUsage, middle: float) -> str:
    return f'<text x="{_LEFT - 8}" y="{middle + 4:.0f}" text-anchor="end">GPU {label(gpu)}</text>'


def _svg(title: str, height: float, parts: Sequence[str]) -> str:
    start = f'<svg viewBox="0 0 {_WIDTH} {height:.0f}" role="img" aria-label="{escaped(title)}">'
    return f'<div class="chart">{start}{"".join(parts)}</svg></div>'
