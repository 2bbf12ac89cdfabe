"""Get a text file's character encoding from chardet, or raise an error if it is ambiguous."""

import re
from pathlib import Path
from typing import BinaryIO

from tabgrow.data.names import format_names

SAMPLE_BYTES = 2**20
DEFAULT_ENCODING = "cp1252"
# chardet's full list has rare encodings that outscore the right one on a few short values.
ENCODINGS = [
    *"utf-8 utf-8-sig utf-16 utf-16-be utf-16-le utf-32 utf-32-be utf-32-le".split(),
    *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1259))),
    *"big5hkscs euc_jis_2004 gb18030 iso8859-2 koi8-r koi8-u mac-roman".split(),
]
# Confidence `a` is significantly higher than `b` if a > CONFIDENCE_RATIO * b + CONFIDENCE_MARGIN.
CONFIDENCE_RATIO = 1.5
CONFIDENCE_MARGIN = 0.01
WEAK_EVIDENCE_FACTOR = 0.7
# No separator is a trail byte of a multi-byte character. < and = hide HTML charset declarations.
_SEPARATOR = re.compile(rb'[,;\t\r\n"<=]')


def detect_encoding(path: Path, file: BinaryIO) -> str:
    """Return `DEFAULT_ENCODING` unless another encoding scores significantly higher."""
    if not (sample := _read_sample(file)):
        return "utf-8"
    import chardet

    candidates = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=len(sample),
        include_encodings=ENCODINGS,
        compat_names=False,
        no_match_encoding=DEFAULT_ENCODING,
    )
    min_confidence = (candidates[0]["confidence"] - CONFIDENCE_MARGIN) / CONFIDENCE_RATIO
    # One letter, as in the Italian weekdays, is weak evidence however often it occurs.
    is_weak = len(set(sample) - set(range(128))) == 1
    if is_weak and any(
        candidate["encoding"] == DEFAULT_ENCODING
        and candidate["confidence"] >= WEAK_EVIDENCE_FACTOR * min_confidence
        for candidate in candidates
    ):
        return DEFAULT_ENCODING
    encodings = [
        candidate["encoding"]
        for candidate in candidates
        if candidate["encoding"] and candidate["confidence"] >= min_confidence
    ]
    if not encodings:
        raise ValueError(f"{path} is not a text table. If it is one, specify its --encoding.")
    texts = {sample.decode(encoding, "replace") for encoding in encodings}
    default_text = sample.decode(DEFAULT_ENCODING, "replace")
    # chardet omits candidates that score zero.
    if "\ufffd" not in default_text and (default_text in texts or min_confidence <= 0):
        return DEFAULT_ENCODING
    if len(texts) > 1:
        raise ValueError(
            f"The character encoding of {path} is ambiguous: {format_names(encodings)} are about "
            "equally likely, and give different text. Specify --encoding, or save the file as "
            "UTF-8."
        )
    return encodings[0]


def _read_sample(file: BinaryIO) -> bytes:
    """Return the distinct non-ASCII values of the first block that has any; empty for ASCII.

    chardet scores byte pairs, so numbers and repeated values would dilute the evidence.
    """
    block = file.read(SAMPLE_BYTES)
    if b"\0" in block[:1024]:  # UTF-16, UTF-32 or binary data, whose bytes cannot be split
        return block
    while block and block.isascii():
        block = file.read(SAMPLE_BYTES)
    values = dict.fromkeys(_SEPARATOR.split(block + file.readline(SAMPLE_BYTES)))
    return b" ".join(value for value in values if not value.isascii())
