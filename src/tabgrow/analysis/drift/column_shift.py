"""Test one column for a shift from its training distribution, and undo that shift."""

import numpy as np
from numpy.typing import NDArray

from tabgrow.analysis.drift.reference import ColumnReference
from tabgrow.data.column_types import UNKNOWN_CATEGORY_CODE, CategoricalColumn

type Values = NDArray[np.float32]  # (row,) a column's first feature

MIN_SHIFTED_FRACTION = 0.1  # of the rows; a smaller shift is not reported
KS_CRITICAL_VALUE = 2.2  # of the two-sample Kolmogorov-Smirnov test, at p = 1 / 8,000
MAX_RARE_LEVEL_COUNT = 5  # levels with at most this many training rows are pooled
MAX_LEVEL_LENGTH = 80  # characters in a description
MIN_REPORTED_SCALE_RATIO = 1.5
MIN_SEVERE_SCALE_RATIO = 5.0
MIN_SEVERE_FRACTION = 0.5
MIN_VALUE_COUNT = 10  # for a scale ratio or a severe shift
MAX_QUICK_TEST_VALUES = 500


def describe_shift(reference: ColumnReference, values: Values) -> str:
    """Return a predicate for the column's name, or "" if no shift is significant.

    Later times and unseen groups are expected, so those columns are tested only for missing values.
    """
    descriptions = [_describe_missing_shift(reference.values, values)]
    expected = _drop_missing(reference.values)
    actual = _drop_missing(values)
    if len(expected) and len(actual) and not reference.column.is_group_or_time:
        if reference.is_categorical:
            descriptions.append(_describe_level_shift(reference, expected, actual))
        else:
            descriptions.append(_describe_numeric_shift(reference, expected, actual))
    return " and ".join(filter(None, descriptions))


def is_severely_shifted(reference: ColumnReference, values: Values) -> bool:
    """Return whether the values are mostly missing, unseen or out of range, or are rescaled.

    This is fast enough to run in `predict`.
    """
    if np.isnan(values).mean() - np.isnan(reference.values).mean() > MIN_SEVERE_FRACTION:
        return True
    column = reference.column
    if column.is_group_or_time or column.value_type not in ("number", "category"):
        return False
    expected = _drop_missing(reference.values)
    actual = _drop_missing(values)
    if len(actual) < MIN_VALUE_COUNT or not len(expected):
        return False
    if reference.is_categorical:
        unseen_fraction = (actual == UNKNOWN_CATEGORY_CODE).mean()
        return bool(
            unseen_fraction > MIN_SEVERE_FRACTION  # which avoids counting the levels
            and unseen_fraction - _estimate_unseen_fraction(expected) > MIN_SEVERE_FRACTION
        )
    is_out_of_range = (actual < expected.min()) | (actual > expected.max())
    if is_out_of_range.mean() > MIN_SEVERE_FRACTION:
        return True
    ratio = _compute_scale_ratio(reference, expected[:MAX_QUICK_TEST_VALUES], actual)
    return not 1 / MIN_SEVERE_SCALE_RATIO < ratio < MIN_SEVERE_SCALE_RATIO


def undo_shift(reference: ColumnReference, features: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return `features` (row, feature), minimally changed to follow the training distribution."""
    features = features.copy()
    is_resampled = _resample_excess_rows(reference, features)
    if reference.is_categorical or reference.column.is_group_or_time:
        return features
    # Quantile mapping: each other value becomes the training value of the same relative rank.
    is_mapped = ~is_resampled & ~np.isnan(features[:, 0])
    donors = reference.features[~np.isnan(reference.values)]
    if is_mapped.any() and len(donors):
        levels = (features[is_mapped, 0].argsort().argsort() + 0.5) / is_mapped.sum()
        features[is_mapped] = donors[donors[:, 0].argsort()[(levels * len(donors)).astype(int)]]
    return features


def _resample_excess_rows(
    reference: ColumnReference, features: NDArray[np.float32]
) -> NDArray[np.bool_]:
    """Replace, in place, rows of overrepresented strata with training rows of the other strata.

    The strata are a category's levels, or else missing and present. Return the replaced rows' mask.
    """
    values = np.concatenate([reference.values, features[:, 0]])
    has_levels = reference.is_categorical and not reference.column.is_group_or_time
    _, strata = np.unique(values if has_levels else np.isnan(values), return_inverse=True)
    expected_strata, actual_strata = np.split(strata, [len(reference.values)])
    expected = _compute_frequencies(expected_strata, strata.max() + 1)
    actual = _compute_frequencies(actual_strata, strata.max() + 1)

    rng = np.random.default_rng(0)
    is_resampled = rng.random(len(features)) > expected[actual_strata] / actual[actual_strata]
    if is_resampled.any():
        deficits = (expected - actual).clip(min=0) / (expected + 1e-30)
        weights = deficits[expected_strata]
        donor_indices = rng.choice(len(weights), is_resampled.sum(), p=weights / weights.sum())
        features[is_resampled] = reference.features[donor_indices]
    return is_resampled


def _describe_missing_shift(expected: Values, actual: Values) -> str:
    expected_fraction = np.isnan(expected).mean()
    actual_fraction = np.isnan(actual).mean()
    if abs(expected_fraction - actual_fraction) > _compute_critical_distance(expected, actual):
        return f"is empty in {actual_fraction:.0%} of rows (training: {expected_fraction:.0%})"
    return ""


def _describe_level_shift(reference: ColumnReference, expected: Values, actual: Values) -> str:
    critical_distance = _compute_critical_distance(expected, actual)
    unseen_fraction = (actual == UNKNOWN_CATEGORY_CODE).mean()
    if unseen_fraction - _estimate_unseen_fraction(expected) > critical_distance:
        return f"has unseen levels in {unseen_fraction:.0%} of rows"

    assert isinstance(reference.column, CategoricalColumn)
    categories = reference.column.categories

    def compute_level_frequencies(codes: Values) -> NDArray[np.float64]:
        """Element 0 pools the unknown and rare levels."""
        is_rare = _find_rare_levels(expected, codes, MAX_RARE_LEVEL_COUNT)
        pooled = np.where(is_rare, UNKNOWN_CATEGORY_CODE, codes).astype(int) + 1
        return _compute_frequencies(pooled, len(categories) + 1)

    expected_frequencies = compute_level_frequencies(expected)
    actual_frequencies = compute_level_frequencies(actual)
    differences = np.abs(actual_frequencies - expected_frequencies)
    # The total variation distance, minus its expected value for two samples of one distribution.
    mean_frequencies = (expected_frequencies + actual_frequencies) / 2
    variances = mean_frequencies * (1 / len(expected) + 1 / len(actual))
    distance = differences.sum() / 2 - np.sqrt(variances / (2 * np.pi)).sum()
    if distance <= critical_distance:
        return ""
    code = int(differences[1:].argmax())
    return (
        f"is {categories[code][:MAX_LEVEL_LENGTH]!r} in {actual_frequencies[code + 1]:.0%} of rows "
        f"(training: {expected_frequencies[code + 1]:.0%})"
    )


def _describe_numeric_shift(reference: ColumnReference, expected: Values, actual: Values) -> str:
    # In a column of mostly zeros, only the other values can show a change of units.
    if not _is_ks_significant(expected, actual) and not _is_ks_significant(
        _drop_zeros(reference, expected), _drop_zeros(reference, actual)
    ):
        return ""
    column = reference.column
    if column.value_type != "number":
        has_decreased = actual.mean() < expected.mean()
        if column.value_type == "date":
            return f"is {'earlier' if has_decreased else 'later'} than in training"
        return f"is {'shorter' if has_decreased else 'longer'} than in training"

    ratio = _compute_scale_ratio(reference, expected, actual)
    if not 1 / MIN_REPORTED_SCALE_RATIO < ratio < MIN_REPORTED_SCALE_RATIO:
        return f"has {ratio:.3g} times its median magnitude in training"
    expected_mean = (expected.mean(dtype=float) - reference.encoded_zero) * reference.scale
    actual_mean = (actual.mean(dtype=float) - reference.encoded_zero) * reference.scale
    if not column.preserves_magnitude:
        return f"is {'higher' if actual_mean > expected_mean else 'lower'} than in training"
    return f"has another distribution, with mean {actual_mean:.4g} (training: {expected_mean:.4g})"


def _compute_critical_distance(expected: Values, actual: Values) -> float:
    """Return the difference in frequency above which a shift is significant and material."""
    ks_distance = KS_CRITICAL_VALUE * (1 / len(expected) + 1 / len(actual)) ** 0.5
    return max(MIN_SHIFTED_FRACTION, ks_distance)


def _is_ks_significant(expected: Values, actual: Values) -> bool:
    """Return whether the Kolmogorov-Smirnov statistic exceeds the critical distance."""
    if not len(expected) or not len(actual):
        return False
    points = np.concatenate([expected, actual])
    expected_cdf = np.searchsorted(np.sort(expected), points, "right") / len(expected)
    actual_cdf = np.searchsorted(np.sort(actual), points, "right") / len(actual)
    statistic = np.abs(expected_cdf - actual_cdf).max()
    return bool(statistic > _compute_critical_distance(expected, actual))


def _compute_scale_ratio(reference: ColumnReference, expected: Values, actual: Values) -> float:
    """Return the ratio of the median magnitudes of the non-zero values, or 1 if it is unknown."""
    expected_sizes = np.abs(_drop_zeros(reference, expected) - reference.encoded_zero)
    actual_sizes = np.abs(_drop_zeros(reference, actual) - reference.encoded_zero)
    has_enough_values = min(len(expected_sizes), len(actual_sizes)) >= MIN_VALUE_COUNT
    if not has_enough_values or not reference.column.preserves_magnitude:
        return 1.0
    return float(np.median(actual_sizes) / np.median(expected_sizes))


def _estimate_unseen_fraction(training_codes: Values) -> float:
    """Return the Good-Turing estimate: the fraction of rows whose level occurs only once."""
    return float(_find_rare_levels(training_codes, training_codes, 1).mean())


def _find_rare_levels(training_codes: Values, codes: Values, max_count: int) -> NDArray[np.bool_]:
    """Return the mask of `codes` that are unknown or have at most `max_count` training rows."""
    known_codes = training_codes[training_codes != UNKNOWN_CATEGORY_CODE]
    levels, counts = np.unique(known_codes, return_counts=True)
    return ~np.isin(codes, levels[counts > max_count])


def _compute_frequencies(indices: NDArray[np.int64], length: int) -> NDArray[np.float64]:
    return np.bincount(indices, minlength=length) / len(indices)


def _drop_missing(values: Values) -> Values:
    return values[~np.isnan(values)]


def _drop_zeros(reference: ColumnReference, values: Values) -> Values:
    return values[~np.isclose(values, reference.encoded_zero, atol=0)]
