"""Metrics, baseline and report content for a numeric target."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tabgrow.analysis.evaluation.metrics import INTERVAL_QUANTILES, compute_regression_metrics
from tabgrow.analysis.formatting import format_number
from tabgrow.analysis.reports.charts import make_regression_charts
from tabgrow.analysis.tasks.base import (
    NO_GAIN_SUMMARY,
    PredictionMatrix,
    ReportSections,
    TaskAnalysis,
)
from tabgrow.backbones.protocol import Support
from tabgrow.data.targets import RegressionTarget
from tabgrow.tasks.predictions import NumpyPrediction, QuantilePrediction, interpolate_quantiles

if TYPE_CHECKING:
    from tabgrow.analysis.evaluation.result import Evaluation


@dataclass
class RegressionAnalysis(TaskAnalysis):
    name: ClassVar[str] = "regression"
    target: RegressionTarget

    @property
    def output_names(self) -> list[str]:
        return [self.target.name or "target"]

    def cast_labels(self, y: NDArray[np.float64]) -> NDArray[Any]:
        return y

    def decode_labels(self, y: NDArray[Any]) -> NDArray[Any]:
        return self.target.decode(y.astype(np.float64))

    def compute_label_mean(self, rows: Support) -> list[float]:
        values = self.decode_labels(rows.y.cpu().numpy())
        return [float(np.average(values, weights=rows.weight.cpu().numpy()))]

    def select_output(self, values: NDArray[np.float64], label: Any) -> NDArray[np.float64]:
        return values

    def get_strata(self, y: NDArray[Any]) -> None:
        return None

    def can_fit(self, y_train: NDArray[Any]) -> bool:
        return True

    def predict_baseline(self, y_train: NDArray[Any]) -> NDArray[np.float64]:
        return np.array([y_train.mean(), *np.quantile(y_train, INTERVAL_QUANTILES)])

    def predict_fold(self, estimator: Any, X_test: Any, y_train: NDArray[Any]) -> PredictionMatrix:
        return np.column_stack(estimator.predict_with_quantiles(X_test, INTERVAL_QUANTILES))

    def to_matrix(self, prediction: NumpyPrediction) -> PredictionMatrix:
        assert isinstance(prediction, QuantilePrediction)
        interval = interpolate_quantiles(prediction, INTERVAL_QUANTILES, self.target)
        return np.column_stack([prediction.mean, interval])

    def compute_metrics(self, y: NDArray[Any], predicted: PredictionMatrix) -> dict[str, float]:
        return compute_regression_metrics(y, predicted)

    def summarize_evaluation(self, evaluation: Evaluation) -> str:
        if not evaluation.scores["rmse"].is_significantly_below(evaluation.baseline["rmse"]):
            return NO_GAIN_SUMMARY
        model = {name: score.mean or 0.0 for name, score in evaluation.scores.items()}
        baseline = {name: score.mean or 0.0 for name, score in evaluation.baseline.items()}
        explained_variance = 1 - (model["rmse"] / baseline["rmse"]) ** 2
        return (
            f"The model explains {explained_variance:.0%} of the variance. Its mean absolute error "
            f"is {format_number(model['mae'])}, against {format_number(baseline['mae'])} for the "
            f"baseline. Its 90% prediction intervals cover {model['coverage_90']:.0%} of the "
            "actual values."
        )

    def make_report_sections(self, evaluation: Evaluation) -> ReportSections:
        return ReportSections(make_regression_charts(evaluation.y, evaluation.predicted[:, 0]))
