"""Build HTML in which every plain string is escaped, so that others' text cannot become markup by an oversight."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Union
from urllib.parse import urlencode

from gpuvalet.model.text import cut
from gpuvalet.views.charts import escaped

COLOURS = 10  # .c0 to .c9 in page.css
_MOST_CHARS = 1000


class Html(str):
    """Markup, as opposed to text."""


Child = Union[str, int, None, bool, Iterable["Child"]]  # noqa: UP007 (a recursive alias cannot use `|` on 3.10)


def joined(*children: Child) -> Html:
    """None and booleans are left out, so that `condition and part` can stand among the children."""
    return Html("".join(map(_markup, children)))


def tag(name: str, /, *children: Child, **attributes: object) -> Html:
    """`tag("td.number.soft", 7, data_label="PID")`."""
    name, *classes = filter(None, name.split("."))
    settings = {"class": " ".join(classes) or None} | {key.replace("_", "-"): each for key, each in attributes.items()}
    start = name + "".join(
        f" {key}" if value is True else f' {key}="{escaped(str(value))}"'
        for key, value in settings.items()
        if value is not None and value is not False
    )
    return Html(f"<{start}>" if name == "input" else f"<{start}>{joined(children)}</{name}>")


def prose(text: str) -> Html:
    """One of the product's own sentences, with its `commands` set apart."""
    parts = text.split("`")
    return joined(
        text if len(parts) % 2 == 0 else [tag("code", each) if at % 2 else each for at, each in enumerate(parts)]
    )


def sentence(text: str) -> Html:
    """Messages are worded to follow `gpu:`."""
    return prose(text[:1].upper() + text[1:])


def section(name: str, title: str, *body: Child, aside: Child = None) -> Html:
    heading = tag("header", tag("h2", title, id=f"{name}-title"), aside)
    return tag("section", heading, *body, id=name, aria_labelledby=f"{name}-title")


def notice(text: str, kind: str = "warning") -> Html:
    return tag(f"p.notice.{kind}", sentence(text))


def empty(text: str) -> Html:
    return tag("p.empty", prose(text))


def pill(state: str) -> Html:
    return tag("span.pill", state, data_state=state)


def table(headings: Sequence[str], rows: Iterable[tuple[str, Sequence[Child]]], kind: str = "") -> Html:
    """Each row has a key, by which it keeps its place and its focus through an update."""

    def row(key: str, cells: Sequence[Child]) -> Html:
        return tag(
            "tr", (tag("td", cell, data_label=label) for label, cell in zip(headings, cells, strict=True)), id=key
        )

    head = tag("thead", tag("tr", (tag("th", each, scope="col") for each in headings)))
    return tag("div.panel", tag(f"table.{kind}", head, tag("tbody", (row(*each) for each in rows))))


def ask_button(label: str, question: str, about: str, kind: str = "", **fields: object) -> Html:
    """Opens a question; nothing happens until that is answered."""
    address = f"{question}?{urlencode(fields)}"
    return tag(f"button.{kind}", label, type="button", data_ask=address, aria_label=f"{label} {about}".rstrip())


def colours_for(names: Iterable[str]) -> dict[str, str]:
    """A name keeps its colour from one update to the next, unless another that is present has it."""
    taken: dict[str, str] = {}
    for name in sorted(set(names)):
        first = zlib.crc32(name.encode(errors="replace"))
        choices = [f"c{(first + step) % COLOURS}" for step in range(COLOURS)]
        taken[name] = next((each for each in choices if each not in taken.values()), choices[0])
    return taken


def _markup(child: Child) -> str:
    if child is None or isinstance(child, bool):
        return ""
    if isinstance(child, Html):
        return child
    if isinstance(child, str | int):
        return escaped(cut(str(child), _MOST_CHARS))
    return "".join(map(_markup, child))
