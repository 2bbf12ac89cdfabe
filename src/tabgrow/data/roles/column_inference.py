"""Infer the type of one column from its values and its name.

The labels are used only to test whether short phrases are predictive as text.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tabgrow.data import exclusions
from tabgrow.data.categories import (
    MAX_CATEGORY_COUNT,
    find_category_tokens,
    merge_boolean_categories,
)
from tabgrow.data.column_types import (
    CategoryColumn,
    Column,
    ContinuousColumn,
    DateColumn,
    IgnoredColumn,
    NumberColumn,
    Role,
    TextColumn,
)
from tabgrow.data.names import format_names
from tabgrow.data.parsing import dates
from tabgrow.data.parsing.strings import (
    INTEGER_PATTERN,
    matches_pattern,
    nullify_missing_tokens,
    parse_exact_numbers,
    sum_weights_by_value,
)
from tabgrow.data.parsing.type_inference import (
    InferredType,
    infer_type,
    make_ambiguous_format_error,
)
from tabgrow.data.pii import contains_pii, is_pii_column
from tabgrow.data.roles.identifiers import (
    MIN_VALUE_COUNT,
    is_entity_name,
    is_mostly_unique,
    is_person_name,
    is_row_label_name,
)
from tabgrow.data.text.encoder import TextEncoder
from tabgrow.data.text.tokens import estimate_mean_word_count, is_natural_language

MIN_FREE_TEXT_WORDS = 3.5  # the mean number of words in a value
MIN_FREE_TEXT_UNIQUE_FRACTION = 0.2
# A category is also tried as text only if unseen categories are likely.
MIN_TEXT_CATEGORIES = 50
MAX_ROWS_PER_TEXT_CATEGORY = 20


def infer_column_type(
    name: str,
    text: pa.Array,
    weight: NDArray[np.float64],
    role: Role | None = None,
    value_format: str = "",
    is_categorical: bool = False,
    ordered_values: pa.Array | None = None,
) -> Column:
    """Return a number, date, ordered category or empty column, or else a category without values.

    `infer_string_role` refines the last. `role` is the user's. The remaining arguments describe the
    source: its decimal separator or date order, whether it has a categorical type, and that type's
    categories if it is ordered.
    """
    if role == "time":
        return _infer_time_column(name, text, weight, value_format)
    if role or (ordered_values is not None and len(ordered_values) > MAX_CATEGORY_COUNT):
        ordered_values = None
    is_ordinal = ordered_values is not None
    is_nominal = is_categorical and not is_ordinal  # numbers in such a type are codes
    may_be_number = role == "number" or not (role or is_nominal or is_ordinal)
    if may_be_number and parse_exact_numbers(text) is not None:
        return NumberColumn(name, decimal_separator=value_format)
    values, total_weights = sum_weights_by_value(nullify_missing_tokens(text), weight)
    if not len(values):
        return IgnoredColumn(name, exclusions.EMPTY)

    is_pii = is_pii_column(name, values)
    if (role or not is_pii) and (inferred := infer_type(values, total_weights, role, is_nominal)):
        column = _make_continuous_column(name, values, inferred, value_format, len(text), role)
        if column and (ordered_values is None or _is_monotonic(column, ordered_values)):
            column.warn_of_invalid_values(pa.array(column.missing_tokens, values.type))
            return column

    if ordered_values is not None and not is_pii:
        categories = normalize_ordered_categories(ordered_values)
        return CategoryColumn(name, categories=categories, is_ordered=True)
    return CategoryColumn(name)


def infer_string_role(
    name: str,
    text: pa.Array,
    weight: NDArray[np.float64],
    role: Role | None,
    y: NDArray[Any] | None,
) -> CategoryColumn | TextColumn | IgnoredColumn:
    """Return a category, a text column without its encoder, or an ignored column.

    `text` is normalized, and contains neither numbers nor dates.
    """
    values, total_weights = sum_weights_by_value(text, weight)
    alphabetical_order = np.asarray(pc.sort_indices(values))
    values = values.take(alphabetical_order)
    total_weights = total_weights[alphabetical_order]
    value_count = len(text) - text.null_count

    may_be_text = not role and not is_person_name(name)
    if role == "text" or (may_be_text and _is_free_text(values, value_count)):
        return TextColumn(name, redacts_pii=not (role and is_pii_column(name, values)))
    if not role and is_pii_column(name, values):
        return IgnoredColumn(name, exclusions.PII)

    is_unique = not role and is_mostly_unique(name, len(values), value_count)
    encoder = None
    if may_be_text and _is_short_text_candidate(
        name, values, value_count, is_unique, y is not None
    ):
        encoder = TextEncoder.fit(text, weight, y, require_signal=True)
    if is_unique and encoder is None:
        return IgnoredColumn(name, exclusions.IDENTIFIER)
    if is_unique:
        return TextColumn(name, redacts_pii=True)

    most_frequent = np.argsort(-total_weights, kind="stable")[:MAX_CATEGORY_COUNT]
    values = values.take(np.sort(most_frequent))
    categories = merge_boolean_categories(values.to_pylist() if role else _list_non_pii(values))
    missing_is_na = "NA" in categories and not text.null_count
    return CategoryColumn(name, categories=categories, missing_is_na=missing_is_na, encoder=encoder)


def normalize_ordered_categories(ordered_values: pa.Array) -> list[str]:
    """Return the categories of an ordered type, without missing-value tokens and PII."""
    tokens = find_category_tokens(nullify_missing_tokens(ordered_values).drop_null())
    return _list_non_pii(nullify_missing_tokens(ordered_values, tokens).drop_null().unique())


def _is_free_text(unique_values: pa.Array, value_count: int) -> bool:
    min_unique_count = max(MIN_VALUE_COUNT, MIN_FREE_TEXT_UNIQUE_FRACTION * value_count)
    is_diverse = len(unique_values) >= min_unique_count or len(unique_values) > MAX_CATEGORY_COUNT
    return is_diverse and estimate_mean_word_count(unique_values) >= MIN_FREE_TEXT_WORDS


def _is_short_text_candidate(
    name: str, unique_values: pa.Array, value_count: int, is_unique: bool, has_labels: bool
) -> bool:
    """Return whether to fit a text encoder to these phrases, to test if they are predictive."""
    if has_labels:
        min_unique_count = np.clip(
            value_count / MAX_ROWS_PER_TEXT_CATEGORY, MIN_TEXT_CATEGORIES, MAX_CATEGORY_COUNT
        )
        is_candidate = is_unique or len(unique_values) >= min_unique_count
    else:  # nothing can validate the text features, so only the most likely columns qualify
        is_candidate = is_unique and not is_row_label_name(name)
    if not is_candidate or is_entity_name(name, require_id_name=True):
        return False
    return is_natural_language(unique_values)


def _infer_time_column(
    name: str, text: pa.Array, weight: NDArray[np.float64], value_format: str
) -> ContinuousColumn:
    column = infer_column_type(name, text, weight, None, value_format)
    is_date = isinstance(column, DateColumn) and column.parts[0] == "days"
    if not isinstance(column, ContinuousColumn) or not (is_date or column.value_type == "number"):
        raise ValueError(
            f'Column {name!r} has the role "time", but holds neither dates nor numbers, so it '
            "gives no order. Convert it, or give the role to another column."
        )
    return replace(column, is_time=True)


def _make_continuous_column(
    name: str,
    unique_values: pa.Array,
    inferred: InferredType,
    value_format: str,
    row_count: int,
    role: Role | None,
) -> ContinuousColumn | None:
    """Return a number or date column, or None for long integers that are categorical codes."""
    if not inferred.is_parsable.any():
        raise ValueError(f"Column {name!r} was given the role {role!r}, but holds no {role}s.")
    is_date = inferred.role == "date"
    if (value_format in dates.DATE_ORDERS) != is_date:  # it is a format of the other type
        value_format = ""
    if not value_format and len(inferred.required_formats) == 1:
        (value_format,) = inferred.required_formats
    if is_date:
        if inferred.ambiguous_value and not value_format:
            raise make_ambiguous_format_error(name, inferred)
        return _make_date_column(name, unique_values, value_format)

    column = _make_number_column(name, unique_values, inferred, value_format)
    if integers := _find_inexact_integers(unique_values.filter(inferred.is_parsable)):
        if not role and 2 * len(integers) <= row_count:
            return None
        column.offset = integers[len(integers) // 2] or 1  # 0 would mean that there is no offset
    return column


def _make_number_column(
    name: str, unique_values: pa.Array, inferred: InferredType, decimal_separator: str
) -> NumberColumn:
    if len(inferred.currencies) > 1:
        raise ValueError(
            f"Column {name!r} has amounts in {format_names(inferred.currencies)}, which cannot be "
            "compared. Convert them to one currency, or move the currency to a separate column."
        )
    return NumberColumn(
        name,
        missing_tokens=sorted(_list_non_pii(unique_values.filter(~inferred.is_parsable))),
        decimal_separator=decimal_separator,
        unit=inferred.unit,
        accept_unitless=inferred.accepts_unitless,
        currency="".join(inferred.currencies),
    )


def _find_inexact_integers(numbers: pa.Array) -> list[int]:
    """Return the sorted unique `numbers` if they are integers and float64 would merge any."""
    if not matches_pattern(numbers, r"\d{16}").any():
        return []
    if not matches_pattern(numbers, INTEGER_PATTERN).all():
        return []
    integers = sorted({int(number) for number in numbers.to_pylist()})
    return integers if len(set(map(float, integers))) < len(integers) else []


def _make_date_column(name: str, unique_values: pa.Array, date_order: str) -> DateColumn:
    days = dates.parse_dates(unique_values).select_order(date_order)
    century_start = dates.infer_century_start(days)
    if century_start != dates.DEFAULT_CENTURY_START:
        days = dates.parse_dates(unique_values, century_start).select_order(date_order)
    is_date = np.isfinite(days)

    has_zone = dates.has_time_zone(unique_values)[is_date]
    has_time_zone = None  # some values have a zone, or all are plain dates at midnight in UTC
    if not has_zone.any():
        has_time_zone = False
    elif has_zone.all() and (days[is_date] % 1).any():
        has_time_zone = True
    return DateColumn(
        name,
        missing_tokens=sorted(_list_non_pii(unique_values.filter(~is_date))),
        date_order=date_order,
        parts=dates.find_varying_parts(days[is_date]),
        has_time_zone=has_time_zone,
        century_start=century_start,
    )


def _is_monotonic(column: ContinuousColumn, ordered_values: pa.Array) -> bool:
    """Return whether the categories of an ordered type are strictly monotonic under `column`."""
    inferred = infer_type(ordered_values, np.ones(len(ordered_values)), None)
    if not inferred or inferred.role != column.value_type:
        return False
    if column.missing_tokens or not inferred.is_parsable.all():
        return False
    steps = np.diff(column.encode_strings(ordered_values)[:, 0])
    return bool((steps > 0).all() or (steps < 0).all())


def _list_non_pii(values: pa.Array) -> list[str]:
    """Return the `values` that a model file may store."""
    return values.filter(~contains_pii(values)).to_pylist()
