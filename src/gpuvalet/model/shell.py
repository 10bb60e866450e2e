"""Words for a command that a person will paste."""

import shlex


def quoted(word: str) -> str:
    """One shell word, all printable: a control character or a stray byte is spelt as bash and zsh read it."""
    if word.isprintable():
        return shlex.quote(word)
    data = word.encode(errors="surrogateescape")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and chr(b) not in "'\\!" else f"\\x{b:02x}" for b in data) + "'"
