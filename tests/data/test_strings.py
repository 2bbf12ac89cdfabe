"""Strings that look the same are normalized to the same value."""

import pyarrow as pa
import pytest

from tabgrow.data.parsing.strings import normalize_strings


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("e\N{COMBINING ACUTE ACCENT}", "\N{LATIN SMALL LETTER E WITH ACUTE}"),
        ("\N{LATIN SMALL LETTER E WITH ACUTE}", "\N{LATIN SMALL LETTER E WITH ACUTE}"),
        ("\N{HANGUL CHOSEONG KIYEOK}\N{HANGUL JUNGSEONG A}", "\N{HANGUL SYLLABLE GA}"),
        ("\N{FULLWIDTH DIGIT ONE}\N{NO-BREAK SPACE}m\N{SUPERSCRIPT TWO}", "1 m2"),
        (" a\N{ZERO WIDTH SPACE}\r\nb ", "a\nb"),
    ],
    ids=["decomposed", "composed", "hangul", "compatibility", "invisible"],
)
def test_normalize_strings_returns_trimmed_nfkc(text, expected):
    assert normalize_strings(pa.array([text], pa.large_string())).to_pylist() == [expected]
