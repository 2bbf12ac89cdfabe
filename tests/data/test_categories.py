import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from tabgrow.data.column_types import UNKNOWN_CATEGORY_CODE

BOOLEAN_FORMATS = [
    ["yes", "no"],
    ["Y", "N"],
    [True, False],
    [1, 0],
    [1.0, 0.0],
    ["t", "f"],
    ["1", "0"],
]
SIZES = ["small", "medium", "large", "huge"]


@pytest.mark.parametrize("role", [None, "category"])
@pytest.mark.parametrize("training_values", BOOLEAN_FORMATS)
def test_encode_matches_booleans_in_every_format(fit_column, training_values, role):
    fitted = fit_column(training_values, role=role)
    for query_values in BOOLEAN_FORMATS:
        assert_array_equal(fitted.encode(query_values), fitted.x)


def test_encode_does_not_match_booleans_to_other_letters_or_numbers(fit_column):
    assert fit_column(["M", "F"]).encode(["0", "no"]).tolist() == [[UNKNOWN_CATEGORY_CODE]] * 2
    with pytest.warns(UserWarning, match="'no' count as missing"):
        assert np.isnan(fit_column([1, 2]).encode(["no"]))


def test_encode_ignores_leading_zeros_unless_ambiguous(fit_column):
    formats = [["01234", "00007"], [1234, 7], [1234.0, 7.0], ["1234.00", "007"]]
    for training_values in formats:
        fitted = fit_column(training_values, role="category")
        for codes in formats:
            assert_array_equal(fitted.encode(codes), fitted.x)
    with pytest.raises(ValueError, match="'c' has '1', where digits"):
        fit_column(["01", "001"], role="category").encode([1])


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"c": pd.Categorical(["large", "small", None], SIZES, ordered=True)}),
        pl.DataFrame({"c": ["large", "small", None]}, schema={"c": pl.Enum(SIZES)}),
        pa.table({"c": pa.DictionaryArray.from_arrays([2, 0, None], SIZES, ordered=True)}),
    ],
)
def test_encode_ranks_ordered_categories_passed_as_strings(fit_column, table):
    fitted = fit_column(table)
    assert not fitted.schema.categorical.any()
    assert_array_equal(fitted.x[:, 0], [2, 0, np.nan])
    assert_array_equal(fitted.encode(SIZES)[:, 0], range(4))
    with pytest.warns(UserWarning, match="'tiny' count as missing"):
        assert np.isnan(fitted.encode(["tiny"]))
    assert fit_column(table, role="category").schema.categorical.all()


def test_ordered_bins_and_numbers_keep_their_order(fit_column):
    bins = pd.cut([5, 50, 500, 15], [0, 9, 20, 100, 1000])
    assert_array_equal(fit_column(bins).encode(bins.astype(str))[:, 0], [0, 2, 3, 1])
    assert fit_column(pd.Categorical([1, 5, 20], ordered=True)).column.role == "number"
    assert_array_equal(
        fit_column(pd.Categorical([1, 5, 9], [9, 1, 5], ordered=True)).x[:, 0], [1, 2, 0]
    )


@pytest.mark.parametrize(
    "categories",
    ["-- - 0 + ++", "+ -", "- 1+ 2+", "EU NA AS", "NA EMEA APAC", "US NA ZA", "Na K Cl"],
)
def test_missing_token_is_category_among_similar_codes(fit_column, categories):
    fitted = fit_column([*categories.split(), None])
    assert fitted.column.categories == sorted(categories.split())
    assert np.isnan(fitted.x[:, 0]).tolist() == [False] * len(categories.split()) + [True]


@pytest.mark.parametrize("categories", ["A+ A- AB+ O- -", "M F NA", "YES NO NA", "Oslo Rome --"])
def test_missing_token_is_missing_among_other_categories(fit_column, categories):
    assert fit_column(categories.split()).column.categories == sorted(categories.split()[:-1])


@pytest.mark.parametrize("encoding", ["cp1252", "latin-1"])
def test_encode_repairs_incorrectly_decoded_utf8(fit_column, encoding):
    cities = ["Zürich", "Besançon", "São Paulo", "Málaga", "Oslo"]
    fitted = fit_column(cities)
    assert_array_equal(fitted.encode([city.encode().decode(encoding) for city in cities]), fitted.x)
    assert fitted.encode(["Genève"]) == UNKNOWN_CATEGORY_CODE


def test_encode_rejects_replacement_characters(fit_column):
    with pytest.raises(ValueError, match=r"Column 'c' has 'Z.rich'.*encoding"):
        fit_column(["Zürich", "Oslo"]).encode(["Zürich".encode("cp1252").decode(errors="replace")])


def test_encode_maps_missing_value_to_category_na(fit_column):
    fitted = fit_column(["EU", "NA", "AS"])
    assert_array_equal(fitted.encode(["EU", None, "AS"]), fitted.x)


def test_boolean_formats_merge_into_two_categories(fit_column):
    assert fit_column(["Yes", "Y", "1", "no", "FALSE"]).x[:, 0].tolist() == [1, 1, 1, 0, 0]
    assert fit_column(["T", "F", "N"]).column.categories == ["F", "N", "T"]


def test_encode_ignores_case_only_if_unambiguous(fit_column):
    fitted = fit_column(["New York", "hid", "hId"])
    assert len(set(fitted.x[:, 0])) == 3
    assert_array_equal(fitted.encode(["new york", "hid", "hId"]), fitted.x)
    assert (fitted.encode(["HID", "Oslo"]) == UNKNOWN_CATEGORY_CODE).all()


def test_encode_matches_integer_categories_passed_as_floats_or_strings(fit_column):
    fitted = fit_column(pd.Categorical([3, 10**10, 7]))
    assert fitted.column.role == "category"
    assert_array_equal(fitted.encode([3.0, 1e10, 7.0]), fitted.x)
    assert_array_equal(fitted.encode(["3.0", "10000000000", "7"]), fitted.x)


def test_encode_rejects_long_code_in_scientific_notation(fit_column):
    fitted = fit_column(["123456789012", "123456789013"], role="category")
    with pytest.raises(ValueError, match=r"'c' has '1.23457E\+11', where digits"):
        fitted.encode(["1.23457E+11"])


def test_words_with_one_frequent_number_are_categories(fit_column):
    assert fit_column(["0"] * 98 + ["A", "B"]).column.categories == ["0", "A", "B"]


def test_category_count_is_limited(fit_column):
    fitted = fit_column([f"item{index // 2}" for index in range(2 * 10_500)])
    assert fitted.x.shape[1] == 1
    assert len(fitted.column.categories) == 10_000
    assert (fitted.x == UNKNOWN_CATEGORY_CODE).sum() == 2 * 500
