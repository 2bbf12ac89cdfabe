import numpy as np
import pandas as pd
import pytest

from tabgrow import TabGrowClassifier
from tabgrow.data import exclusions
from tabgrow.data.frame import Frame
from tabgrow.data.roles.schema_inference import infer_frame_schema
from tabgrow.io.tables.options import FileOptions
from tabgrow.io.tables.reading import read_labelled_table

SPARSE_INTEGERS = np.random.default_rng(0).permutation(10**5)[:100].astype(float)
CARD_NUMBERS = [4111111111111111, 5555555555554444, 378282246310005, 6011111111111117]


@pytest.mark.parametrize(
    "name",
    "CustomerID,cust_no,Order Number,uuid,PassengerId,customerid,ORDERNUM,Unnamed: 0,Invoice #,"
    "index,id_client,user.id,SK_ID_CURR,Sr. No.,policy_code,EmployeeNumber,RowNumber,ID2".split(
        ","
    ),
)
def test_named_id_is_excluded_despite_missing_and_duplicate_values(fit_column, name):
    values = SPARSE_INTEGERS.copy()
    values[:3], values[3:18] = np.nan, values[20:35]
    assert fit_column(values, name).column.exclusion == exclusions.IDENTIFIER
    assert fit_column([f"{v:.0f}" for v in values], name).column.exclusion == exclusions.IDENTIFIER
    assert fit_column([f"A-{v}" for v in values], name).column.exclusion == exclusions.IDENTIFIER
    assert fit_column(values, name, "number").column.role == "number"
    assert fit_column(values % 12, name).column.role == "number"


@pytest.mark.parametrize(
    "name", "paid,no of rooms,AMOUNT PAID,price_index,week_no,Reynolds number,valid,bid".split(",")
)
def test_name_that_only_resembles_an_id_is_not_excluded(fit_column, name):
    assert fit_column(SPARSE_INTEGERS, name).column.role == "number"


@pytest.mark.parametrize(
    ("name", "start", "is_id"),
    [
        *[(name, 1, True) for name in ("", "X", "V1", "0", "level_0", "n", "case", "nummer")],
        *[(name, 1001, True) for name in ("customer", "_c0", "Obs")],
        *[(name, 0, False) for name in ("age", "depth_m", "Dose", "day", "x", "atomic number")],
        ("systolic", 80, False),
    ],
)
def test_counter_is_excluded_but_increasing_measurement_is_not(fit_column, name, start, is_id):
    values = np.arange(start, start + 100.0)
    values[7], values[9] = np.nan, values[8]
    assert (fit_column(values, name).column.exclusion == exclusions.IDENTIFIER) == is_id


@pytest.mark.parametrize(
    ("name", "template"),
    [
        *[
            ("c", template)
            for template in (
                "p{}@example.com|Ann Lee <a{}@mail.co.uk>|(415) 555-012{}|415-555-012{}|"
                "415.555.012{}|+1415555012{}|+44 20 7946 095{}|020 7946 095{}|06 12 34 56 7{}|"
                "0171 123456{}|07911 12345{}|123-45-678{}|123 45 678{}|4111 1111 1111 111{}|"
                "4111-1111-1111-111{}|3782 822463 1000{}|DE89 3704 0044 0532 0130 0{}|"
                "001-415-555-012{}x123|0791112345{}"
            ).split("|")
        ],
        *[(name, "415555012{}") for name in ("phone", "HomePhone", "Mobile No.", "tel_2", "fax")],
        *[(name, "12345678{}") for name in ("SSN", "social_security_number", "cc_num")],
        ("Phone", "555-012{}"),
        ("contact_number", "612 345 67{}"),
    ],
)
def test_pii_column_is_excluded_unless_it_has_a_role(fit_column, tmp_path, name, template):
    values = [template.format(row % 7) for row in range(200)]
    assert fit_column(values[:3], name).column.exclusion == exclusions.PII
    assert fit_column(values, name).column.exclusion == exclusions.PII
    assert fit_column(values, name, "category").column.categories == sorted(set(values))
    if values[0].isdigit() and name != "c":  # as numbers, only the name identifies them
        assert fit_column([*map(float, values), None], name).column.exclusion == exclusions.PII
    pd.DataFrame({name: values, "y": "a"}).to_csv(tmp_path / "t.csv", index=False)
    frame = read_labelled_table(tmp_path / "t.csv", "y", FileOptions()).frame
    assert infer_frame_schema(frame).schema.exclusions == {name: exclusions.PII}


@pytest.mark.parametrize("value_type", [int, float, str])
def test_card_numbers_are_detected_by_check_digit(fit_column, value_type):
    assert (
        fit_column([value_type(card) for card in CARD_NUMBERS * 9]).column.exclusion
        == exclusions.PII
    )
    assert fit_column([value_type(card + 1) for card in CARD_NUMBERS * 9]).column.role == "number"
    array = Frame(np.array([CARD_NUMBERS]).T)
    assert infer_frame_schema(array).schema.exclusions == {"x0": exclusions.PII}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("c", ["1 012 345 678,50", "2 000 000 000", "415 555 012"]),
        ("c", ["123.4567891", "+12.345678912", "<0.1"]),
        ("c", ["01-02-2024 10:30:00 +01:00", "13-02-2024 11:30:00 +01:00"]),
        ("c", [1_700_000_000_000, 1_700_000_000_001]),
        ("c", ["10.0.0.1", "192.168.100.200"]),
        ("phone", ["iPhone 15", "Pixel 8"]),
        ("phone_revenue", [12_000_000, 13_000_000]),
        ("mobile", [0, 5, 12_000_000]),
        ("card", ["2024-01-31", "2025-01-31"]),
    ],
)
def test_values_that_resemble_pii_are_not_excluded(fit_column, name, values):
    assert fit_column(values, name).column.role != "ignored"


@pytest.mark.filterwarnings("error")
def test_schema_omits_pii_among_other_values(fit_column):
    pii_values = ["zelda@example.com", "415-555-0199", "987-65-4321", "card 4111111111111111"]
    columns = [
        [*pii_values, *"abcdefg"] * 3,
        [*pii_values, *map(str, range(100, 1000, 9))],
        [*pii_values, *pd.date_range("2020", periods=99).astype(str)],
        [
            f"please call or write to {pii_values[n % 4]} or 2125550123 on day {n}"
            for n in range(60)
        ],
    ]
    for values, role in zip(columns, ["category", "number", "date", "text"], strict=True):
        fitted = fit_column(values)
        assert fitted.column.role == role
        assert not any(
            part in fitted.serialized for part in ("zelda", "0199", "4321", "4111", "2125")
        )


@pytest.fixture
def uninformative_table(rng):
    columns = {
        "CustomerID": rng.permutation(10**6)[:60],
        "case": rng.permutation(60),
        "name": [f"Person {index}" for index in range(60)],
        "country": "NO",
        "fax": None,
        "year": np.arange(1960, 2020),
        "price": rng.permutation(10**6)[:60],
        "flag": [1, None] * 30,
    }
    return pd.DataFrame(columns)


def test_uninformative_columns_are_excluded_with_a_reason(uninformative_table):
    schema, x, _ = infer_frame_schema(Frame(uninformative_table))
    expected = dict.fromkeys(["CustomerID", "case", "name"], "an ID or a name")
    assert schema.exclusion_descriptions == expected | {"country": "constant", "fax": "empty"}
    assert x.shape == (60, 3)


def test_role_overrides_replace_inferred_roles(uninformative_table):
    overrides = {"case": "number", "name": "category", "year": "category", "price": "ignored"}
    schema = infer_frame_schema(Frame(uninformative_table), None, overrides).schema
    assert {column.name: column.role for column in schema.columns}.items() >= overrides.items()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"cost": "number"}, "no column 'cost'"),
        ({"name": "float"}, "column 'name' must be one of .* not 'float'"),
        ({"name": "date"}, "'name' .* holds no dates"),
        ({"name": "time"}, "'name' .* holds neither dates nor numbers"),
        ({"name": "id", "case": "id"}, "role 'id', not 'name', 'case'"),
    ],
)
def test_invalid_role_override_raises(uninformative_table, overrides, message):
    with pytest.raises(ValueError, match=message):
        infer_frame_schema(Frame(uninformative_table), None, overrides)


def test_fit_raises_if_every_column_is_excluded(uninformative_table):
    with pytest.raises(ValueError, match="'name'"):
        TabGrowClassifier().fit(uninformative_table[["name"]], uninformative_table["year"] % 2)
