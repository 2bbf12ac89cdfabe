"""Metrics, baseline and report content for a target of classes."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tabgrow.analysis.evaluation.metrics import (
    compute_classification_metrics,
    compute_minority_metrics,
)
from tabgrow.analysis.reports import charts
from tabgrow.analysis.tasks.base import (
    NO_GAIN_SUMMARY,
    PredictionMatrix,
    ReportSections,
    TaskAnalysis,
)
from tabgrow.backbones.protocol import Support
from tabgrow.data.targets import ClassificationTarget
from tabgrow.io.predictions import DecisionThreshold, find_minority_class
from tabgrow.tasks.predictions import NumpyPrediction

if TYPE_CHECKING:
    from tabgrow.analysis.evaluation.result import Evaluation

MAX_IMBALANCED_FRACTION = 0.25  # with a smaller minority class, accuracy is misleading
BASELINE_PSEUDOCOUNT = 0.5  # per class, so that one without training rows has probability > 0
MIN_AUC_BY_RATING = {"nearly perfect": 0.97, "very good": 0.9, "good": 0.8, "fair": 0.7}


@dataclass
class ClassificationAnalysis(TaskAnalysis):
    name: ClassVar[str] = "classification"
    target: ClassificationTarget
    minority_index: int | None = None
    is_imbalanced: bool = False

    @property
    def output_names(self) -> list[str]:
        return [str(label) for label in self.target.classes]

    def cast_labels(self, y: NDArray[np.float64]) -> NDArray[Any]:
        return y.astype(np.int64)

    def decode_labels(self, y: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self.target.classes[y])

    def compute_label_mean(self, rows: Support) -> list[float]:
        one_hot = rows.targets.double().cpu().numpy()
        return np.average(one_hot, axis=0, weights=rows.weight.cpu().numpy()).tolist()

    def select_output(self, values: NDArray[np.float64], label: Any) -> NDArray[np.float64]:
        if label is None:
            return values[..., -1]
        return values[..., int(self.target.encode(np.array([label], object))[0])]

    def detect_imbalance(self, y: NDArray[Any]) -> Self:
        if self.target.n_classes != 2:
            return self
        minority_index = find_minority_class(np.bincount(y))
        is_imbalanced = bool((y == minority_index).mean() < MAX_IMBALANCED_FRACTION)
        return replace(self, minority_index=minority_index, is_imbalanced=is_imbalanced)

    def get_strata(self, y: NDArray[Any]) -> NDArray[np.int64]:
        return y

    def can_fit(self, y_train: NDArray[Any]) -> bool:
        return len(np.unique(y_train)) >= 2

    def predict_baseline(self, y_train: NDArray[Any]) -> NDArray[np.float64]:
        counts = np.bincount(y_train, minlength=self.target.n_classes) + BASELINE_PSEUDOCOUNT
        return counts / counts.sum()

    def predict_fold(self, estimator: Any, X_test: Any, y_train: NDArray[Any]) -> PredictionMatrix:
        """A class without training rows gets its baseline probability."""
        priors = self.predict_baseline(y_train)
        seen_classes = np.unique(y_train)
        seen_proba = estimator.predict_proba(X_test)
        proba = np.tile(priors, (len(seen_proba), 1))
        proba[:, seen_classes] = seen_proba * priors[seen_classes].sum()
        return proba

    def to_matrix(self, prediction: NumpyPrediction) -> PredictionMatrix:
        return prediction.expected_value

    def compute_metrics(self, y: NDArray[Any], predicted: PredictionMatrix) -> dict[str, float]:
        metrics = compute_classification_metrics(y, predicted)
        if not self.is_imbalanced:
            return metrics
        is_positive = y == self.minority_index
        return compute_minority_metrics(is_positive, predicted[:, self.minority_index]) | metrics

    def summarize_evaluation(self, evaluation: Evaluation) -> str:
        scores = evaluation.scores
        baseline = evaluation.baseline
        improves_auc = baseline["auc"].is_significantly_below(scores["auc"])
        improves_log_loss = scores["log_loss"].is_significantly_below(baseline["log_loss"])
        if not (improves_auc or improves_log_loss):
            return NO_GAIN_SUMMARY
        sentences = []
        if auc := scores["auc"].mean:
            sentences.append(f"Class separation is {_rate_auc(auc)} (AUC {auc:.2f}).")
        if self.is_imbalanced and evaluation.thresholds:
            sentences.append(self._summarize_minority_class(evaluation))
        else:
            sentences.append(
                f"Accuracy is {scores['accuracy'].mean:.1%}, against "
                f"{baseline['accuracy'].mean:.1%} for always predicting the majority class."
            )
        return " ".join(sentences)

    def make_report_sections(self, evaluation: Evaluation) -> ReportSections:
        y = evaluation.y
        proba = evaluation.predicted
        labels = self.output_names
        minority = self.minority_index
        section_charts = []
        if minority is not None and y.min() < y.max():
            make_curve = (
                charts.make_precision_recall_chart if self.is_imbalanced else charts.make_roc_chart
            )
            section_charts.append(make_curve(y == minority, proba[:, minority], labels[minority]))
        section_charts.append(charts.make_calibration_chart(y, proba, labels, minority))

        if minority is not None and (decision := evaluation.decision):
            y_predicted = DecisionThreshold(decision.label, minority, decision.threshold)(proba)
        else:
            y_predicted = proba.argmax(1)
        return ReportSections(section_charts, charts.make_confusion_matrix(y, y_predicted, labels))

    def _summarize_minority_class(self, evaluation: Evaluation) -> str:
        assert self.minority_index is not None
        label = self.output_names[self.minority_index]
        is_positive = evaluation.y == self.minority_index
        prevalence = is_positive.mean()
        flagged_fraction = max(0.1, prevalence)
        point = min(evaluation.thresholds, key=lambda point: abs(point.flagged - flagged_fraction))
        is_detected = evaluation.predicted[is_positive].argmax(1) == self.minority_index
        advice = ", so choose a lower threshold" if is_detected.mean() < 0.5 else ""
        return (
            f"The {point.flagged:.0%} of rows with the highest probability of {label!r} contain "
            f"{point.recall:.0%} of that class, a lift of {point.lift:.1f}. Only {prevalence:.1%} "
            f"of the rows are {label!r}, so accuracy is misleading. Predicting the most probable "
            f"class detects {is_detected.sum():,} of {len(is_detected):,}{advice}."
        )


def _rate_auc(auc: float) -> str:
    ratings = (rating for rating, min_auc in MIN_AUC_BY_RATING.items() if auc >= min_auc)
    return next(ratings, "weak")
