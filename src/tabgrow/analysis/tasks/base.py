"""The interface through which evaluation, drift detection and explanations depend on the task.

A prediction matrix has shape (row, output). Its outputs are the class probabilities, or the mean
followed by the quantiles at `INTERVAL_QUANTILES`.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tabgrow.analysis.reports.charts import Chart, ConfusionMatrix
from tabgrow.backbones.protocol import Support
from tabgrow.data.targets import Target
from tabgrow.tasks.predictions import NumpyPrediction

if TYPE_CHECKING:
    from tabgrow.analysis.evaluation.result import Evaluation

type PredictionMatrix = NDArray[np.float64]

NO_GAIN_SUMMARY = "The model is not significantly better than a baseline that ignores all columns."


class ReportSections(NamedTuple):
    """The task-specific content of an evaluation report."""

    charts: list[Chart]
    confusion_matrix: ConfusionMatrix | None = None


class TaskAnalysis(ABC):
    """Metrics, baseline, stratification and report content for one target."""

    name: ClassVar[str]
    target: Target
    minority_index: int | None = None  # only for two classes, after `detect_imbalance`

    @property
    @abstractmethod
    def output_names(self) -> list[str]:
        """The name of each column of a prediction's `expected_value`."""

    @abstractmethod
    def cast_labels(self, y: NDArray[np.float64]) -> NDArray[Any]:
        """Convert the result of `target.to_numeric` to the dtype that the other methods take."""

    @abstractmethod
    def decode_labels(self, y: NDArray[Any]) -> NDArray[Any]:
        """Convert an ensemble's labels to the original classes or units."""

    @abstractmethod
    def compute_label_mean(self, rows: Support) -> list[float]:
        """Return the weighted mean label of `rows`, with one element per output name."""

    @abstractmethod
    def select_output(self, values: NDArray[np.float64], label: Any) -> NDArray[np.float64]:
        """Select `label` on the last axis of `values`, if the task gives them a class axis."""

    def detect_imbalance(self, y: NDArray[Any]) -> Self:
        """Return the analysis with the minority class of `y`, if there is one."""
        return self

    @abstractmethod
    def get_strata(self, y: NDArray[Any]) -> NDArray[np.int64] | None:
        """Return the classes by which folds are stratified, or None."""

    @abstractmethod
    def can_fit(self, y_train: NDArray[Any]) -> bool:
        """Return whether an estimator accepts these training labels."""

    @abstractmethod
    def predict_baseline(self, y_train: NDArray[Any]) -> NDArray[np.float64]:
        """Return the constant prediction (output,) of a model that ignores all columns."""

    @abstractmethod
    def predict_fold(self, estimator: Any, X_test: Any, y_train: NDArray[Any]) -> PredictionMatrix:
        """Predict `X_test` with an estimator that was fitted on the labels `y_train`."""

    @abstractmethod
    def to_matrix(self, prediction: NumpyPrediction) -> PredictionMatrix: ...

    @abstractmethod
    def compute_metrics(self, y: NDArray[Any], predicted: PredictionMatrix) -> dict[str, float]:
        """Return the metrics by name, with NaN for those that are undefined on `y`."""

    @abstractmethod
    def summarize_evaluation(self, evaluation: Evaluation) -> str:
        """Return a few sentences that compare the model with the baseline."""

    @abstractmethod
    def make_report_sections(self, evaluation: Evaluation) -> ReportSections: ...
