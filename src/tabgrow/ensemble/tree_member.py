"""A member that predicts with gradient-boosted trees, whose errors differ from a kernel's."""

from dataclasses import asdict, dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from tabgrow.backbones.protocol import Support
from tabgrow.backbones.quantiles import N_QUANTILES
from tabgrow.ensemble.member import FunctionJob, make_function_jobs
from tabgrow.ensemble.runtime import MemberRuntime, QueryBatch
from tabgrow.features.boosting import (
    Booster,
    TreeRows,
    TreeSettings,
    convert_to_log_proba,
    train_booster,
)
from tabgrow.utils.codec import INTEGER, Codec, Custom, Nullable, Record
from tabgrow.utils.tensor_codec import TENSOR


class Spread(NamedTuple):
    """A regression's distribution around the mean: one shape, scaled for each row."""

    log_scale: Booster
    offsets: Tensor  # (quantile,) with mean 0, in units of the scale


@dataclass(frozen=True, eq=False)
class TreeMember:
    """`Member` documents the methods."""

    booster: Booster
    settings: TreeSettings
    seed: int
    spread: Spread | None = None  # None for classification

    type_tag: ClassVar[str] = "trees"
    codec: ClassVar[Codec]

    @property
    def is_built(self) -> bool:
        return True

    def make_jobs(self, batch: QueryBatch) -> list[FunctionJob]:
        return make_function_jobs(self.predict_outputs, batch.x)

    def predict_outputs(self, x: Tensor) -> Tensor:
        margins = self.booster.predict_margins(x)
        if (spread := self.spread) is not None:
            return margins + spread.log_scale.predict_margins(x).exp() * spread.offsets
        return convert_to_log_proba(margins)

    def reindex_rows(self, new_indices: Tensor) -> Self:
        return self

    def add_rows(self, runtime: MemberRuntime, row_indices: Tensor) -> Self:
        return self.refit_booster(runtime.rows)

    def refit_booster(self, rows: Support) -> Self:
        """Train as many trees again on all of `rows`, which needs no validation rows."""
        booster = train_booster(
            TreeRows.from_support(rows),
            self.settings,
            self.booster.round_count,
            seed=self.seed,
            thread_count=torch.get_num_threads(),
        )
        return replace(self, booster=booster)

    def validate_state(self, row_count: int) -> None:
        self.booster.validate_state()
        if self.spread is not None:
            self.spread.log_scale.validate_state()
            if self.spread.offsets.shape != (N_QUANTILES,):
                raise ValueError(f"a tree member has {len(self.spread.offsets)} quantiles")


BOOSTER_CODEC = Record(Booster, content=TENSOR, is_categorical=TENSOR)
TreeMember.codec = Record(
    TreeMember,
    booster=BOOSTER_CODEC,
    settings=Custom(asdict, lambda stored: TreeSettings(**stored)),
    seed=INTEGER,
    spread=Nullable(Record(Spread, log_scale=BOOSTER_CODEC, offsets=TENSOR)),
)
