"""A member that predicts with one multilayer perceptron."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor

from tabgrow.backbones.protocol import Support
from tabgrow.backbones.quantiles import NORMAL_SCORES
from tabgrow.ensemble.encoders.input_scaler import INPUT_SCALER_CODEC, InputScaler
from tabgrow.ensemble.member import FunctionJob, make_function_jobs
from tabgrow.ensemble.networks.perceptron import Perceptron
from tabgrow.ensemble.networks.training import NetworkRows, Schedule, train_perceptron
from tabgrow.ensemble.runtime import BASE_VIEW, MemberRuntime, QueryBatch
from tabgrow.utils.codec import BOOLEAN, FLOAT, INTEGER, Codec, ListOf, Record
from tabgrow.utils.tensor_codec import TENSOR

MAX_LOG_STD = 3  # in units of the encoded target
CALIBRATION_COVERAGE = 0.9
CALIBRATION_SCORE = 1.645  # the half-width of a standard normal interval with that coverage


@dataclass(frozen=True, eq=False)
class NetworkMember:
    """It sees no combined features. `Member` documents the methods."""

    scaler: InputScaler
    input_means: Tensor
    perceptron: Perceptron
    schedule: Schedule
    is_regression: bool
    std_multiplier: float = 1.0  # from the validation rows, for regression

    type_tag: ClassVar[str] = "network"
    codec: ClassVar[Codec]

    @property
    def is_built(self) -> bool:
        return True

    def make_jobs(self, batch: QueryBatch) -> list[FunctionJob]:
        return make_function_jobs(self.predict_outputs, batch.encode_rows(BASE_VIEW))

    def predict_outputs(self, x: Tensor) -> Tensor:
        parameters = [parameter.double() for parameter in self.perceptron.list_parameters()]
        inputs = self.scaler(x.double()) - self.input_means
        outputs = Perceptron.from_parameters(parameters).forward(inputs)
        if not self.is_regression:
            return outputs.log_softmax(1)
        mean, log_std = outputs.chunk(2, 1)
        std = self.std_multiplier * log_std.clamp(max=MAX_LOG_STD).exp()
        return mean + std * NORMAL_SCORES.to(mean)

    def calibrate_spread(self, validation_rows: Support) -> Self:
        """Scale a regression's intervals to cover these rows. Training stops for the mean alone."""
        if not self.is_regression:
            return self
        quantiles = self.predict_outputs(validation_rows.x)
        std = (quantiles[:, -1] - quantiles[:, 0]) / float(NORMAL_SCORES[-1] - NORMAL_SCORES[0])
        scores = (validation_rows.y - quantiles.mean(1)).abs() / (std + 1e-12)
        multiplier = float(scores.quantile(CALIBRATION_COVERAGE)) / CALIBRATION_SCORE
        return replace(self, std_multiplier=self.std_multiplier * multiplier)

    def reindex_rows(self, new_indices: Tensor) -> Self:
        return self

    def add_rows(self, runtime: MemberRuntime, row_indices: Tensor) -> Self:
        return self.refit_perceptron(runtime.base_rows)

    def refit_perceptron(self, rows: Support) -> Self:
        """Train for as many steps again on all of `rows`, which needs no validation rows."""
        inputs = NetworkRows.from_support(rows)
        perceptron, _ = train_perceptron(inputs, self.schedule)
        return replace(self, scaler=inputs.scaler, input_means=inputs.means, perceptron=perceptron)

    def validate_state(self, row_count: int) -> None:
        self.perceptron.forward(self.input_means[None])  # it raises an error if shapes differ


NetworkMember.codec = Record(
    NetworkMember,
    scaler=INPUT_SCALER_CODEC,
    input_means=TENSOR,
    perceptron=Record(
        Perceptron,
        frequencies=TENSOR,
        phases=TENSOR,
        input_gains=TENSOR,
        weights=ListOf(TENSOR),
        biases=ListOf(TENSOR),
    ),
    schedule=Record(Schedule, planned_steps=INTEGER, steps=INTEGER, seed=INTEGER),
    is_regression=BOOLEAN,
    std_multiplier=FLOAT,
)
