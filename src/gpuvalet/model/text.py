"""Others' text, made safe and measured for a terminal."""


def printable(text: str) -> str:
    """Control characters, escape sequences and direction overrides spelt out, so that they stay text."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in "\xa0\u3000" else ascii(char)[1:-1] for char in text)


def width(text: str) -> int:
    """Columns on a terminal. The wcwidth package would take longer to import than `gpu` takes to run."""
    return len(text) if text.isascii() else sum(map(_char_width, text))


def cut(text: str, columns: int, *, keep_end: bool = False) -> str:
    """At most `columns` wide, with an ellipsis where something is left out."""
    if len(text) <= 2 * columns and width(text) <= columns:
        return text
    kept, used = [], 1
    for char in (text[::-1] if keep_end else text)[: 4 * columns]:
        used += _char_width(char)
        if used > columns:
            break
        kept.append(char)
    return "…" + "".join(reversed(kept)) if keep_end else "".join(kept) + "…"


def fit(text: str, columns: int) -> str:
    """Exactly `columns` wide."""
    if text.isascii() and len(text) <= columns:
        return text.ljust(columns)
    text = cut(text, columns)
    return text + " " * (columns - width(text))


def wrap(text: str, columns: int) -> list[str]:
    """Printable lines, broken between words where possible."""
    lines: list[str] = []
    for word in printable(text).split():
        if lines and width(lines[-1]) + 1 + width(word) <= columns:
            lines[-1] += f" {word}"
            continue
        while width(word) > columns:
            lines.append(cut(word, columns + 1).removesuffix("…") if width(word) > columns + 1 else word[:-1])
            word = word[len(lines[-1]) :]
        lines.append(word)
    return lines


def _char_width(char: str) -> int:
    if char < "\u0300" or char == "\ufe0f":  # the latter makes the symbol before it two columns wide
        return 1
    import unicodedata

    if unicodedata.category(char) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1
