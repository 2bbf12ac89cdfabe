"""Encode date, text and entity columns for baselines that accept only numbers and categories."""

import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype
from sklearn.feature_extraction.text import TfidfVectorizer

from tabgrow.research.benchmark.manifest import Description
from tabgrow.research.benchmark.tables import Indices

MAX_VOCABULARY_SIZE = 500  # of each text column
TFIDF_PREFIX = "tf-idf of "  # of the names of the columns that encode text


def prepare_baseline_columns(
    X: pd.DataFrame, train_indices: Indices, description: Description
) -> pd.DataFrame:
    """Return numeric and categorical columns. TF-IDF is fitted to the training rows only."""
    frames = []
    for name, column in X.items():
        is_date_string = name == description.time and not is_numeric_dtype(column)
        if name == description.group:
            frames.append(column.astype("string").to_frame())
        elif name in description.text:
            frames.append(_encode_text(column, train_indices).add_prefix(f"{TFIDF_PREFIX}{name}: "))
        elif is_date_string or is_datetime64_any_dtype(column):
            frames.append(_encode_dates(column).add_prefix(f"{name}: "))
        else:
            frames.append(column.to_frame())
    return pd.concat(frames, axis=1)


def _encode_text(column: pd.Series, train_indices: Indices) -> pd.DataFrame:
    texts = column.astype("string").fillna("")
    vectorizer = TfidfVectorizer(min_df=2, max_features=MAX_VOCABULARY_SIZE)
    try:
        vectorizer.fit(texts.iloc[train_indices])
    except ValueError:  # no term occurs in two rows
        return pd.DataFrame(index=column.index)
    values = vectorizer.transform(texts).toarray()
    return pd.DataFrame(values, index=column.index, columns=vectorizer.get_feature_names_out())


def _encode_dates(column: pd.Series) -> pd.DataFrame:
    dates = pd.to_datetime(column).dt.tz_localize(None)
    days = (dates - pd.Timestamp(0)) / pd.Timedelta(days=1)
    return pd.DataFrame({"days": days, "month": dates.dt.month, "weekday": dates.dt.day_of_week})
