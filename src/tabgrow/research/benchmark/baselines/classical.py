"""Tree ensembles and linear models, with default settings and their recommended preprocessing."""

from typing import Any, Self

import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from tabgrow.research.benchmark.baselines.preprocessing import TFIDF_PREFIX
from tabgrow.research.benchmark.tables import split_fold


def build_catboost(X: pd.DataFrame, thread_count: int, is_regression: bool) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    estimator_type = CatBoostRegressor if is_regression else CatBoostClassifier
    model = estimator_type(
        cat_features=_list_categorical_columns(X),
        thread_count=thread_count,
        verbose=0,
        allow_writing_files=False,
    )
    return make_pipeline(FunctionTransformer(_fill_missing_categories), model)


def build_early_stopping_catboost(X: pd.DataFrame, thread_count: int, is_regression: bool) -> Any:
    preprocessor, model = build_catboost(X, thread_count, is_regression)
    model.set_params(iterations=10_000, learning_rate=0.05, early_stopping_rounds=100)
    return make_pipeline(preprocessor, _EarlyStoppingCatBoost(model))


class _EarlyStoppingCatBoost(BaseEstimator):  # type: ignore[misc]
    """Passes a fifth of the training rows to CatBoost as its validation set."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def fit(self, X: pd.DataFrame, y: Any) -> Self:
        train_indices, validation_indices = split_fold(y)
        eval_set = (X.iloc[validation_indices], y[validation_indices])
        self.model_ = self.model.fit(X.iloc[train_indices], y[train_indices], eval_set=eval_set)
        return self

    def predict(self, X: pd.DataFrame) -> Any:
        return self.model_.predict(X)

    def predict_proba(self, X: pd.DataFrame) -> Any:
        return self.model_.predict_proba(X)


def build_lightgbm(X: pd.DataFrame, thread_count: int, is_regression: bool) -> Any:
    from lightgbm import LGBMClassifier, LGBMRegressor

    estimator_type = LGBMRegressor if is_regression else LGBMClassifier
    model = estimator_type(n_jobs=thread_count, verbose=-1, random_state=0)
    return make_pipeline(FunctionTransformer(_prepare_lightgbm_frame), model)


def build_random_forest(X: pd.DataFrame, thread_count: int, is_regression: bool) -> Any:
    estimator_type = RandomForestRegressor if is_regression else RandomForestClassifier
    model = estimator_type(n_jobs=thread_count, random_state=0)
    return build_numeric_pipeline(X, StandardScaler(), model)


def build_linear_model(X: pd.DataFrame, thread_count: int, is_regression: bool) -> Any:
    model = Ridge() if is_regression else LogisticRegression(max_iter=1000)
    return build_numeric_pipeline(X, StandardScaler(), model)


def build_numeric_pipeline(X: pd.DataFrame, scaler: Any, model: Any) -> Any:
    """Return a pipeline that one-hot encodes categories and imputes and scales numeric columns."""
    one_hot_encoder = OneHotEncoder(
        handle_unknown="infrequent_if_exist", max_categories=100, sparse_output=False
    )
    # TF-IDF columns are not scaled, since that would inflate rare terms.
    tfidf_columns = [name for name in X if name.startswith(TFIDF_PREFIX)]
    column_transformer = make_column_transformer(
        (one_hot_encoder, _list_categorical_columns(X)),
        ("passthrough", tfidf_columns),
        remainder=make_pipeline(SimpleImputer(add_indicator=True), scaler),
    )
    return make_pipeline(FunctionTransformer(_fill_missing_categories), column_transformer, model)


def _list_categorical_columns(X: pd.DataFrame) -> list[str]:
    return list(X.select_dtypes(exclude="number").columns)


def _fill_missing_categories(X: pd.DataFrame) -> pd.DataFrame:
    names = _list_categorical_columns(X)
    return X.assign(**{name: X[name].astype("string").fillna("") for name in names})


def _prepare_lightgbm_frame(X: pd.DataFrame) -> pd.DataFrame:
    X = X.astype(dict.fromkeys(_list_categorical_columns(X), "category"))
    # LightGBM rejects some characters in column names.
    return X.set_axis([f"c{index}" for index in range(X.shape[1])], axis=1)
