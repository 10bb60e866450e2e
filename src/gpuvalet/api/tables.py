"""A table as plain text and as HTML. The HTML sets no colour of text or ground, so it suits any theme."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from gpuvalet.model.text import fit, printable, width

_NEARLY_FULL = 0.9
_CELL = "text-align:left;vertical-align:top"
_BAR = "display:inline-block;width:7em;height:.7em;margin-right:.7em;border-radius:2px;overflow:hidden"


@dataclass(frozen=True)
class Cell:
    text: str
    filled: float | None = None  # draws a bar


Row = Sequence[str | Cell]


def number(value: float | None, unit: str) -> str:
    return "?" if value is None else f"{value:.0f}{unit}"


def part_of(part: float | None, whole: float | None, text: str) -> Cell:
    return Cell(text, part / whole if part is not None and whole else None)


def as_text(rows: Sequence[Row], heads: Row = ()) -> str:
    lines = [[printable(_cell(each).text) for each in row] for row in (heads, *rows) if row]
    widths = [max(map(width, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([*map(fit, line[:-1], widths), line[-1]]).rstrip() for line in lines)


def as_html(rows: Sequence[Row], heads: Row = ()) -> str:
    """With no heads, the first cell of each row is one."""
    head = f"<thead><tr>{''.join(_html('th', each) for each in heads)}</tr></thead>" if heads else ""
    body = "".join(
        f"<tr>{''.join(_html('td' if heads or at else 'th', each) for at, each in enumerate(row))}</tr>" for row in rows
    )
    # The classes keep MathJax from reading the dollars of a command line.
    return f'<table class="tex2jax_ignore mathjax_ignore" style="margin-left:0">{head}<tbody>{body}</tbody></table>'


def paragraph(text: str) -> str:
    return f'<p class="tex2jax_ignore mathjax_ignore">{escape(printable(text))}</p>'


def _cell(value: str | Cell) -> Cell:
    return Cell(value) if isinstance(value, str) else value


def _html(tag: str, value: str | Cell) -> str:
    cell, bar = _cell(value), ""
    if cell.filled is not None:
        colour = "#e5533d" if cell.filled > _NEARLY_FULL else "#2f8fdd"
        inner = f"display:block;height:100%;width:{min(cell.filled, 1):.0%};background-color:{colour}"
        bar = f'<span style="{_BAR};background-color:rgba(128,128,128,0.3)"><span style="{inner}"></span></span>'
    return f'<{tag} style="{_CELL}">{bar}{escape(printable(cell.text))}</{tag}>'
