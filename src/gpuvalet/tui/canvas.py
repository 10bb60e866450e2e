"""A widget that shows given lines, and draws again only those that have changed. That keeps `gpu top` cheap."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import groupby, zip_longest
from operator import itemgetter

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from gpuvalet.tui.ink import Line


class Canvas(Widget):
    ALLOW_SELECT = False
    lines: Sequence[Line] = ()

    def __init__(self) -> None:
        super().__init__()
        self._strips: dict[int, Strip] = {}

    def show(self, lines: Sequence[Line]) -> None:
        changed = [y for y, (old, new) in enumerate(zip_longest(self.lines, lines)) if old != new]
        self.lines, columns = lines, self.size.width
        for y in changed:
            self._strips.pop(y, None)
        if changed:
            self.refresh(*(Region(0, y, columns, 1) for y in changed))

    def render_lines(self, crop: Region) -> list[Strip]:
        """It has no border, padding or tint, so Textual's pass over every segment for those is left out."""
        return [self.render_line(y).crop(crop.x, crop.right) for y in crop.line_range]

    def render_line(self, y: int) -> Strip:
        columns, strip = self.size.width, self._strips.get(y)
        if strip is None or strip.cell_length != columns:
            spans = groupby(self.lines[y] if y < len(self.lines) else (), key=itemgetter(1))
            is_plain = self.app.no_color
            segments = [
                Segment("".join([text for text, _ in alike]), _style(words, is_plain)) for words, alike in spans
            ]
            strip = self._strips[y] = Strip(segments).adjust_cell_length(columns, _style("", is_plain))
        return strip


@cache
def _style(words: str, is_plain: bool) -> Style:
    return Style.parse(words).without_color if is_plain else Style.parse(words)
