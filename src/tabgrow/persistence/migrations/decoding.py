"""Recover stored columns from float32 features, for files that hold rows in no other form."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from tabgrow.data.column_types import (
    UNKNOWN_CATEGORY_CODE,
    CategoricalColumn,
    Column,
    ContinuousColumn,
    TextColumn,
    VocabularyTextColumn,
)
from tabgrow.data.scaling import apply_knots
from tabgrow.data.schema import Schema
from tabgrow.data.stored_column import REDACTED, STRING, StoredColumn
from tabgrow.data.targets import RegressionTarget, Target
from tabgrow.data.text.ngrams import BAG_TYPE, to_bags


def decode_labels(target: Target, encoded: Tensor) -> NDArray[np.float64]:
    y = encoded.double().cpu().numpy()
    if not isinstance(target, RegressionTarget):
        return y
    y = target.decode(y)
    for limit in (target.lower_bound, target.upper_bound):  # so that a zero is a zero again
        if limit is not None:
            y[np.abs(y - limit) < 1e-6 * (target.scale + np.abs(y - target.median))] = limit
    return y


def decode_columns(schemas: Sequence[Schema], x: Tensor) -> list[StoredColumn]:
    """Return the used columns of `schemas`, whose features are side by side in `x`."""
    columns = []
    for schema, part in zip(
        schemas, x.split([len(s.source_indices) for s in schemas], 1), strict=True
    ):
        features = part.double().cpu().numpy() * schema.scales + schema.origins
        for index, column in enumerate(schema.columns):
            if column.feature_count:
                values = _decode_values(column, features[:, schema.source_indices == index])
                spec = make_storage_spec(column)
                columns.append(StoredColumn(spec, values, is_approximate=True))
    return columns


def make_storage_spec(column: Column) -> Column:
    """Return `column` without what was fitted only to compute its features."""
    if column.role == "text":
        return TextColumn(column.name, user_specified=column.user_specified)
    if isinstance(column, ContinuousColumn):
        return replace(column, knots=[])
    return column.remove_text_features()


def _decode_values(column: Column, features: NDArray[np.float64]) -> pa.Array:
    first = np.ascontiguousarray(features[:, 0])
    if isinstance(column, CategoricalColumn):
        codes = pa.array(
            np.where(first <= UNKNOWN_CATEGORY_CODE, len(column.categories), first),
            from_pandas=True,
        )
        return pa.array([*column.categories, REDACTED], STRING).take(codes.cast(pa.int64()))
    if isinstance(column, TextColumn | VocabularyTextColumn):
        return _decode_text(column, first, features[:, 1:] > 0)
    if isinstance(column, ContinuousColumn) and column.knots:
        first = apply_knots(first, column.knots[::-1])
    distance = np.abs(first - np.fmin.reduce(first, initial=np.inf))
    is_integer = np.abs(first - first.round()) <= 1e-7 * distance
    return pa.array(np.where(is_integer, first.round(), first), from_pandas=True)


def _decode_text(
    column: TextColumn | VocabularyTextColumn,
    log_length: NDArray[np.float64],
    has_word: NDArray[np.bool_],
) -> pa.Array:
    """The features give only the length of a text and its most common words."""
    if isinstance(column, VocabularyTextColumn):
        texts = [" ".join(np.array(column.vocabulary)[row]) for row in has_word]
    else:
        assert column.encoder is not None
        buckets = column.encoder.buckets.ids[column.encoder.word_indices]
        lists = [np.sort(buckets[row[: len(buckets)]]) for row in has_word]
        texts = [" ".join(map(str, terms)) for terms in lists]
    terms, _, keys = to_bags(pa.array(texts, STRING), keep_pii=True).flatten()
    if isinstance(column, TextColumn):
        terms = pa.array(lists, terms.type)
    lengths = np.expm1(np.nan_to_num(log_length)).round().astype(np.int64)
    is_missing = pa.array(np.isnan(log_length))
    return pa.StructArray.from_arrays(
        [terms, lengths, keys], fields=list(BAG_TYPE), mask=is_missing
    )
