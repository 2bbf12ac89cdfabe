"""Text columns: detection, hashed features, cross-fitted scores and privacy."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from tabgrow import TabGrowClassifier, TabGrowRegressor, evaluate, load
from tabgrow.data.column_types.serialization import deserialize_column
from tabgrow.data.exclusions import IDENTIFIER
from tabgrow.data.frame import Frame
from tabgrow.data.parsing.conversion import to_strings
from tabgrow.data.roles.schema_inference import infer_frame_schema
from tabgrow.data.text import encoder, ngrams, scores
from tabgrow.data.text.ngrams import HashBuckets, compute_text_keys
from tabgrow.data.text.scores import N_FOLDS, RIDGE_PENALTY, AggregatedLabels, TextScorer
from tabgrow.persistence.migrations.columns import migrate_column


def make_random_words(rng, count):
    return ["".join(word) for word in rng.choice(list("abcdefghiklmnoprstu"), (count, 7))]


def make_payees(rng, labels, names=("FUELCO", "BAKERY")):
    """Return short, unique strings whose first word is determined by the label."""
    return [f"{names[label]} {rng.integers(1e5, 1e6)} NORTH" for label in labels]


def make_reviews(rng, labels):
    """Return strings without spaces whose last word is determined by the label."""
    words = ["产品", "今天", "商店", "快递", "包装", "颜色", "价格", "朋友"]
    return ["".join([*rng.choice(words, 7), ["很差", "很好"][label]]) for label in labels]


def infer_schema(values, y=None, weight=None, name="c", role=None):
    """Return the schema and the features of a table of one column."""
    weight = np.ones(len(values)) if weight is None else weight
    frame = Frame(pd.DataFrame({name: values}))
    return infer_frame_schema(frame, weight, role and {name: role}, keep_one=False, y=y)[:2]


def compute_features(values, y, **options):
    return infer_schema(values, y, **options)[1]


def is_identifier(values, y=None, name="c"):
    schema, _ = infer_schema(values, y, name=name)
    return schema.exclusions == {name: IDENTIFIER}


def encode_values(schema, values):
    return schema.encode(Frame(pd.DataFrame({"c": values})), {"c": 0})


def count_matched_buckets(buckets, texts):
    return buckets.compute_tf_idf(to_strings(texts)).count_nonzero(1).tolist()


@pytest.fixture
def y(rng):
    return rng.integers(0, 2, 300)


@pytest.mark.parametrize("make_texts", [make_payees, make_reviews])
def test_classifier_learns_short_and_unspaced_text_and_saves_only_hashes(rng, y, make_texts):
    X = pd.DataFrame({"c": make_texts(rng, y)})
    model = TabGrowClassifier(mode="instant").fit(X[:200], y[:200])
    assert model.roles_ == {"c": "text"}
    expected = model.predict_proba(X[150:])
    assert_array_equal(expected.argmax(1), y[150:])

    model.save(file := io.BytesIO())
    loaded = load(io.BytesIO(file.getvalue()))
    assert_allclose(loaded.predict_proba(X[150:]), expected, rtol=0, atol=1e-9)
    assert b"fuelco" not in file.getvalue().lower()


def test_short_unique_strings_are_identifiers_unless_predictive(rng, y):
    assert is_identifier(make_payees(rng, y), rng.permutation(y))
    for name in ("surname", "Customer Name", "order_id"):
        assert is_identifier(make_payees(rng, y), y, name=name)
    # A counter predicts the labels of a sorted table, but is still an identifier.
    for template in ("Person {n}", "{group}-{n:04}"):
        ids = [template.format(n=n, group=["case", "ctrl"][n // 150]) for n in range(300)]
        assert is_identifier(ids, np.sort(y))


def test_short_strings_without_labels_are_text_if_words_repeat(rng, y):
    schema, _ = infer_schema(make_payees(rng, y))
    assert schema.columns[0].role == "text"
    assert is_identifier(make_random_words(rng, 300))
    assert is_identifier(make_payees(rng, y), name="name")


def test_category_of_phrases_has_level_and_text_features(rng):
    professions = make_random_words(rng, 60)
    ranks = rng.integers(0, 2, 400)
    titles = [f"{['Júnior', 'Sênior'][rank]} {rng.choice(professions)}" for rank in ranks]
    salary = ranks + rng.normal(0, 0.1, 400)
    model = TabGrowRegressor(mode="instant").fit(pd.DataFrame({"c": titles}), salary)
    schema = model.model_.schema
    assert model.roles_ == {"c": "category"}
    assert np.flatnonzero(schema.categorical).tolist() == [0]

    unseen = pd.DataFrame({"c": ["Júnior welder", "Sênior welder"]})
    assert_allclose(model.predict(unseen), [0, 1], atol=0.2)
    misdecoded = titles[0].encode().decode("cp1252")
    assert_array_equal(encode_values(schema, [misdecoded]), encode_values(schema, titles[:1]))

    # A user-specified category has no text features, and nor has an uninformative one.
    assert compute_features(titles, salary, role="category").shape == (400, 1)
    assert compute_features([rng.choice(professions) for _ in salary], salary).shape == (400, 1)


def test_label_does_not_leak_into_features_of_its_row(rng, y):
    values = make_reviews(rng, y)
    original = compute_features(values, y)
    flipped = compute_features(values, np.r_[1 - y[0], y[1:]])
    assert_array_equal(original[0], flipped[0])
    assert (original[1:] != flipped[1:]).any()


def test_sample_weights_equal_duplicate_rows_in_any_order(rng, y):
    values = np.array(make_reviews(rng, y))
    counts = rng.integers(1, 4, len(y))
    rows = rng.permutation(np.repeat(np.arange(len(y)), counts))
    weighted = compute_features(values, y, weight=counts / 2)
    assert_array_equal(weighted[rows], compute_features(values[rows], y[rows]))


def test_features_are_equal_at_fit_and_in_any_batch(rng, y, monkeypatch):
    values = [*make_reviews(rng, y[:-1]), None]
    schema, training_features = infer_schema(values, y)
    values += ["很好 new", "!", "a " * 9000]
    features = encode_values(schema, values)
    assert_array_equal(features[:300], training_features)
    assert np.flatnonzero(np.isnan(features).any(1)).tolist() == [299]
    for index in (0, 299, 300, 301, 302):
        assert_array_equal(encode_values(schema, [values[index]])[0], features[index])
    monkeypatch.setattr(ngrams, "TERMS_PER_BLOCK", 5000)
    assert_array_equal(encode_values(schema, values), features)


def test_intervals_keep_coverage_with_near_duplicate_texts(rng):
    shops = rng.integers(100, size=1700)
    X = pd.DataFrame({"c": make_payees(rng, shops, make_random_words(rng, 100))})
    y = rng.normal(size=100)[shops] + rng.normal(size=1700)
    model = TabGrowRegressor(mode="instant").fit(X[:700], y[:700])
    lower, upper = model.predict_quantiles(X[700:], [0.05, 0.95]).T
    assert np.mean((lower < y[700:]) & (y[700:] < upper)) > 0.83


def test_scorer_equals_weighted_ridge_regression_on_other_folds(rng):
    tf_idf = rng.normal(0, 0.3, (40, 6)).astype(np.float32)
    keys = np.arange(40)
    labels = AggregatedLabels(rng.normal(size=(40, 1)), rng.uniform(1, 3, 40))
    scorer = TextScorer.fit(sparse.csr_array(tf_idf), keys, labels)

    x, y, weight = (array[keys % N_FOLDS != 1] for array in (tf_idf, *labels))
    gram = x.T * weight @ x + RIDGE_PENALTY * np.eye(6)
    expected = np.linalg.solve(gram, x.T * weight @ (y - np.average(y, 0, weight)))
    assert_allclose(scorer.coefficients[1], expected, atol=1e-4)

    seen_score, unseen_score = scorer.predict(sparse.csr_array(tf_idf[[1, 1]]), np.array([1, 401]))
    assert_allclose(seen_score, tf_idf[1] @ expected, atol=1e-4)
    assert_allclose(unseen_score, tf_idf[1] @ scorer.coefficients.mean(0), atol=1e-4)


def test_encoder_limits_scores_coefficients_and_sample_size(rng, monkeypatch):
    monkeypatch.setattr(encoder, "MAX_TERMS", 30_000)
    monkeypatch.setattr(encoder, "MAX_COEFFICIENTS", 50_000)
    y = rng.integers(40, size=600)
    schema, features = infer_schema(make_payees(rng, y, make_random_words(rng, 40)), y)
    scorer = schema.columns[0].encoder.scorer
    assert scorer.coefficients.shape[2] == scores.MAX_SCORES
    assert scorer.coefficients.size < 50_000
    assert len(scorer.bloom_filter) < 300  # one byte for each sampled text
    assert np.isfinite(features).all()


def test_rare_terms_and_pii_have_no_buckets(y):
    contacts = ["zq@xkw.vj", "415-555-0199"]
    values = [f"please call about item {n % 7} or {n % 43} {contacts[n % 2]}" for n in range(300)]
    values[:2] = ["please call Qwyjz", "call Qwyjz please"]
    schema, _ = infer_schema(values, y)
    queries = ["\N{SNOWMAN}", "qwyjz", "xkw", "zq@", "please"]
    counts = count_matched_buckets(schema.columns[0].encoder.buckets, queries)
    assert counts[:4] == [1] * 4  # every text is padded with spaces
    assert counts[4] > 20


def test_long_text_is_truncated_for_ngrams_and_for_words():
    buckets = HashBuckets.from_texts(to_strings(["zebra a", "zebra b", "zebra c", "d"]), 99)
    counts = count_matched_buckets(buckets, ["x" * n + " zebra" for n in (290, 300, 4990, 5000)])
    assert counts[0] > 20
    assert counts[1:] == [2, 2, 1]


def test_hashes_stored_in_model_files_are_stable():
    assert compute_text_keys(to_strings(["Zürich", "ZÜRICH"])).tolist() == [3999171237, 3999171237]
    buckets = HashBuckets.from_texts(to_strings(["é", "É", "é é"]), 99)
    assert buckets.ids.tolist() == [522011, 5008347, 10360220, 14204888, 14864616, 22431467]


def test_format_1_text_column_encodes_word_indicators():
    stored = migrate_column({"name": "c", "role": "text", "words": ["late", "good"]})
    features = deserialize_column(stored).encode_strings(pa.array(["Good!"], pa.large_string()))
    assert_allclose(features, [[np.log(6), 0, 1]])


@pytest.fixture(scope="module")
def base_classifier():
    """Return a classifier fitted on the first 100 rows of one noisy column, with all the rows."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 300)
    X = pd.DataFrame({"n": y + rng.normal(0, 2, 300)})
    return TabGrowClassifier(mode="instant").fit(X[:100], y[:100]), X, y


@pytest.mark.parametrize("make_texts", [make_payees, make_reviews])
def test_grow_uses_predictive_text(rng, base_classifier, make_texts):
    model, X, y = base_classifier
    X = X.assign(c=make_texts(rng, y))
    grown = model.grow(X[100:200], y[100:200], roles={"c": "text"})
    assert grown.score(X[200:], y[200:]) > 0.95


def test_grow_does_not_confirm_uninformative_text(rng, base_classifier):
    model, X, y = base_classifier
    X = X.assign(c=make_reviews(rng, rng.permutation(y)))
    grown = model.grow(X[100:200], y[100:200], roles={"c": "text"})
    assert not grown.growth_.confirmed


def test_evaluate_detects_duplicate_rows_and_leakage_in_text(rng, y):
    X = pd.DataFrame({"c": make_payees(rng, y[:100]), "n": rng.normal(size=100)})
    rows = np.r_[:100, :30]
    result = evaluate(TabGrowClassifier(mode="instant", roles={"c": "text"}), X.iloc[rows], y[rows])
    assert "duplicates together" in result.split
    assert list(result.leaks) == ["c"]
