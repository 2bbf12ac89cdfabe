"""A member that predicts with extremely randomized trees, which follow near-duplicate rows."""

from dataclasses import dataclass
from typing import ClassVar, Self

from torch import Tensor

from tabgrow.backbones.protocol import Support
from tabgrow.backbones.quantiles import convert_moments_to_quantiles
from tabgrow.ensemble.member import FunctionJob, make_function_jobs
from tabgrow.ensemble.runtime import BASE_VIEW, MemberRuntime, QueryBatch
from tabgrow.features.forest import Forest, train_forest
from tabgrow.utils.codec import BOOLEAN, INTEGER, Codec, Record
from tabgrow.utils.tensor_codec import TENSOR

CLASS_SMOOTHING = 0.01  # the total probability that is divided equally among the classes


@dataclass(frozen=True, eq=False)
class ForestMember:
    """It sees no combined features. `Member` documents the methods."""

    forest: Forest
    feature_count: int
    is_regression: bool
    seed: int

    type_tag: ClassVar[str] = "forest"
    codec: ClassVar[Codec]

    @classmethod
    def from_rows(cls, rows: Support, tree_count: int, seed: int) -> Self:
        return cls(train_forest(rows, tree_count, seed), rows.x.shape[1], rows.regression, seed)

    @property
    def is_built(self) -> bool:
        return True

    def make_jobs(self, batch: QueryBatch) -> list[FunctionJob]:
        return make_function_jobs(self.predict_outputs, batch.encode_rows(BASE_VIEW))

    def predict_outputs(self, x: Tensor) -> Tensor:
        values = self.forest.predict_values(x)
        if self.is_regression:
            return convert_moments_to_quantiles(values)
        return (values + CLASS_SMOOTHING / values.shape[1]).log().log_softmax(1)

    def reindex_rows(self, new_indices: Tensor) -> Self:
        return self

    def add_rows(self, runtime: MemberRuntime, row_indices: Tensor) -> Self:
        return self.from_rows(runtime.base_rows, len(self.forest.roots), self.seed)

    def validate_state(self, row_count: int) -> None:
        self.forest.validate_state(self.feature_count)


ForestMember.codec = Record(
    ForestMember,
    forest=Record(
        Forest,
        roots=TENSOR,
        features=TENSOR,
        thresholds=TENSOR,
        missing_children=TENSOR,
        children=TENSOR,
        values=TENSOR,
    ),
    feature_count=INTEGER,
    is_regression=BOOLEAN,
    seed=INTEGER,
)
