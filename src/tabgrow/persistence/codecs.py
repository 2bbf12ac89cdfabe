"""Codecs and names that compact models and `inspect` need. This module must not import PyTorch."""

from tabgrow.adaptation.report import GrowthReport
from tabgrow.data.change import Change
from tabgrow.data.schema import Schema
from tabgrow.data.targets import target_from_json
from tabgrow.utils.codec import BOOLEAN, FLOAT, INTEGER, STRING, Custom, ListOf, Nullable, Record

FORMAT = 3  # of full models
STAGE_TAG = "stage"

SCHEMA = Custom(Schema.to_json, Schema.from_json)
TARGET = Custom(lambda target: target.to_json(), target_from_json)
# Stored as pairs, so that a column's name is never a key that has a meaning in the file.
BY_COLUMN = Custom(lambda mapping: list(mapping.items()), dict)
GROWTH_REPORT = Record(
    GrowthReport,
    method=STRING,
    used=BY_COLUMN,
    set_aside=BY_COLUMN,
    n_rows=INTEGER,
    n_labels=INTEGER,
    changed=INTEGER,
    confirmed=Nullable(BOOLEAN),
    gain=Nullable(FLOAT),
    gain_error=Nullable(FLOAT),
    again=BOOLEAN,
)
CHANGE = Record(
    Change,
    **dict.fromkeys(
        "n_rows added repeated relabelled modified unlabelled forgotten".split(), INTEGER
    ),
    **dict.fromkeys("new_classes new_columns ordinary absent dropped".split(), ListOf(STRING)),
    new_levels=BY_COLUMN,
    old_scores=BY_COLUMN,
)
