import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from wcwidth import wcswidth

from gpuvalet.model.text import cut, fit, printable, width, wrap

MIXED = st.text("ab 学習한é\u0301🚀", max_size=30)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("\x1b[2J", r"\x1b[2J"),
        ("a\nb\r\x07\x9b", r"a\nb\r\x07\x9b"),
        ("\u202eyp.exe", r"\u202eyp.exe"),
        ("\udcff", r"\udcff"),
        ("学習\u3000é\n", "学習\u3000é\\n"),
    ],
)
def test_what_would_steer_a_terminal_is_spelt_out(text, shown):
    assert printable(text) == shown


@given(st.text())
def test_printable_text_holds_no_control_character(text):
    assert not any(unicodedata.category(char).startswith("C") for char in printable(text))


@pytest.mark.parametrize("form", ["NFC", "NFD"])
@pytest.mark.parametrize(
    "text", ["train.py", "模型训练.ipynb", "データ分析", "ﾃｽﾄ", "학습 노트", "café", "🚀 run", "❤\ufe0f"]
)
def test_width_agrees_with_wcwidth(text, form):
    text = unicodedata.normalize(form, text)
    assert width(text) == wcswidth(text)


def test_a_cut_shows_where_something_is_left_out():
    assert [cut("train.py", columns) for columns in (8, 7, 1, 0)] == ["train.py", "train.…", "…", ""]
    assert cut("week3/cnn.ipynb", 10, keep_end=True) == "…cnn.ipynb"


def test_a_wide_character_is_never_halved():
    assert (cut("模型训练", 6), fit("模型训练", 6)) == ("模型…", "模型… ")


@given(MIXED, st.integers(0, 20), st.booleans())
def test_a_cut_is_never_too_wide_and_a_fit_is_exact(text, columns, keep_end):
    assert width(cut(text, columns, keep_end=keep_end)) <= columns
    assert width(fit(text, columns)) == columns


def test_lines_break_between_words_where_they_can():
    assert wrap("one two three abcdefghijk l", 8) == ["one two", "three", "abcdefgh", "ijk l"]


@given(MIXED, st.integers(2, 20))
def test_wrapping_loses_nothing_and_no_line_is_too_wide(text, columns):
    lines = wrap(text, columns)
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert all(width(line) <= columns for line in lines)


def test_wrapping_ends_even_where_no_character_fits():
    assert wrap("学習", 1) == ["学", "習"]


def test_wrapped_text_is_printable():
    assert wrap("a\x1bb", 20) == [r"a\x1bb"]
