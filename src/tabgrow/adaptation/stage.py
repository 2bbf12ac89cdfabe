"""A predictor that adapts another one to further columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tabgrow.adaptation.discriminant.model import DiscriminantModel
from tabgrow.adaptation.report import GrowthReport
from tabgrow.adaptation.rows import AdaptationRows
from tabgrow.adaptation.tabii.model import TabIIModel
from tabgrow.adaptation.tabii.recipe import TabIIRecipe
from tabgrow.adaptation.target_bins import ClassLabels, TargetBins
from tabgrow.data.schema import Schema
from tabgrow.predictors.batching import replace_rows
from tabgrow.predictors.imputation import HotDeckImputer, predict_with_imputation
from tabgrow.predictors.protocol import DEFAULT_OPTIONS, PredictOptions, Predictor, Wrapper
from tabgrow.tasks.classification import ClassificationTask
from tabgrow.tasks.predictions import ClassPrediction


class StageConfig(NamedTuple):
    """How a stage is fitted. It is stored, so that every refit uses the same method."""

    tabii: TabIIRecipe | None = None  # None: the default method
    group_column: str | None = None  # these two decide the validation folds
    time_column: str | None = None


@dataclass(frozen=True, eq=False)
class Stage(Wrapper[Any]):
    """Its features follow those of `base`. A row with no value in them keeps its prediction."""

    schema: Schema  # of the new columns
    report: GrowthReport
    config: StageConfig
    base_feature_count: int
    masked_features: Sequence[int]  # the group and the time, which a stage would memorize
    method: DiscriminantModel | TabIIModel | None = None  # None: predictions are unchanged
    bins: TargetBins | None = None  # for regression
    sample: Tensor | None = None  # of its concatenated `AdaptationRows`; format 1 has none

    @property
    def discretization(self) -> Any:
        """The conversion between the model's predictions and the method's class probabilities."""
        return self.bins or ClassLabels()

    def predict(self, x: Tensor, options: PredictOptions = DEFAULT_OPTIONS) -> Any:
        base_x = x[:, : self.base_feature_count]
        return self.adapt_prediction(x, self.base.predict(base_x, options), options)

    @torch.no_grad()
    def adapt_prediction(
        self, x: Tensor, prediction: Any, options: PredictOptions = DEFAULT_OPTIONS
    ) -> Any:
        """Return the prediction for `x`, given that of `base`. Later features are ignored."""
        base_width = self.base_feature_count
        x = x[:, : base_width + len(self.schema.source_indices)]
        has_new_value = x[:, base_width:].isfinite().any(1)
        if self.method is None or not has_new_value.any():
            return prediction
        x = mask_features(x[has_new_value], self.masked_features)
        base = prediction.select_rows(has_new_value)
        base_proba = self.discretization.compute_proba(base)
        rows = AdaptationRows(x[:, :base_width], x[:, base_width:], base_proba)
        proba = self._predict_proba(rows, PredictOptions(options.report_progress))
        adapted = self.discretization.make_prediction(base, proba)
        return replace_rows(prediction, has_new_value, adapted)

    def get_children(self) -> Sequence[Predictor[Any]]:
        if isinstance(self.method, DiscriminantModel) and self.method.ensemble is not None:
            return [self.base, self.method.ensemble]
        return [self.base]

    def replace_children(self, children: Sequence[Predictor[Any]]) -> Self:
        base, *ensembles = children
        method = self.method
        if isinstance(method, DiscriminantModel) and ensembles:
            method = replace(method, ensemble=ensembles[0])
        return replace(self, base=base, method=method)

    def _predict_proba(self, rows: AdaptationRows, options: PredictOptions) -> Tensor:
        """Impute the missing values of the new features that had none in training."""
        method = self.method
        assert method is not None
        if self.sample is None or not rows.new_features.isnan().any():
            return method.predict_proba(rows, options)
        widths = [part.shape[1] for part in rows]

        def predict_rows(values: Tensor) -> ClassPrediction[Tensor]:
            base_x, new_x, base_proba = values.split(widths, 1)
            imputed = AdaptationRows(base_x.float(), new_x.float(), base_proba)
            return ClassPrediction(method.predict_proba(imputed, options))

        def draw_rows(values: Tensor, mask: Tensor) -> Tensor:
            return self._imputer.draw_rows(values.flip(1), mask.flip(1)).flip(2)

        x = torch.cat([part.double() for part in rows], 1)
        is_unknown = x.isnan() & ~self.sample.isnan().any(0)
        is_unknown[:, : widths[0]] = False
        task = ClassificationTask()
        return predict_with_imputation(predict_rows, draw_rows, task, x, is_unknown).proba

    @cached_property
    def _imputer(self) -> HotDeckImputer:
        """Its features are reversed, as it uses only the first ones and the last matter most."""
        assert self.sample is not None
        categorical = self.sample.new_zeros(self.sample.shape[1], dtype=torch.bool)
        start, flags = self.base_feature_count, self.schema.categorical
        categorical[start : start + len(flags)] = categorical.new_tensor(flags)
        return HotDeckImputer(self.sample.double().flip(1), categorical.flip(0))


def mask_features(x: Tensor, feature_indices: Sequence[int]) -> Tensor:
    """Return `x` with these features set to 0."""
    if not feature_indices:
        return x
    return x.index_fill(1, x.new_tensor(feature_indices, dtype=torch.long), 0)
