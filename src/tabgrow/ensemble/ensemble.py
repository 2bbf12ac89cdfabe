"""A weighted list of members, which is the leaf predictor of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from tabgrow.backbones.duplicates import hash_rows
from tabgrow.backbones.protocol import Backbone, Support
from tabgrow.ensemble.context_member import ContextMember
from tabgrow.ensemble.duplicate_counts import DuplicateCounts
from tabgrow.ensemble.encoders.encoder_ensemble import EncoderEnsemble
from tabgrow.ensemble.group_effects import GroupEffects
from tabgrow.ensemble.member import Member, predict_members
from tabgrow.ensemble.recipe import Recipe
from tabgrow.ensemble.runtime import FEATURE_VIEWS, MemberRuntime, QueryBatch, RoutingEmbedding
from tabgrow.features.generated import GeneratedFeatures
from tabgrow.features.lookup import find_keys
from tabgrow.predictors.batching import compute_block_size, concatenate_predictions
from tabgrow.predictors.protocol import DEFAULT_OPTIONS, PredictOptions, Predictor
from tabgrow.tasks.predictions import BasePrediction
from tabgrow.tasks.protocol import Task
from tabgrow.utils.tensor_codec import check_indices


@dataclass(frozen=True, eq=False)
class Ensemble[P: BasePrediction = Any]:
    task: Task[P]
    rows: Support  # the unique training rows, without generated features
    source_indices: Tensor  # (row,) the index of each in the table given to `fit`
    backbone: Backbone
    recipe: Recipe
    generated_features: GeneratedFeatures
    members: Sequence[Member]
    weights: Sequence[float]  # of the members
    embedding: RoutingEmbedding | None = None
    encoders: EncoderEnsemble | None = None
    group_effects: Sequence[GroupEffects] = ()
    duplicate_counts: DuplicateCounts | None = None  # only for classification

    @cached_property
    def runtime(self) -> MemberRuntime:
        rows = self.generated_features.transform_training_rows(self.rows)
        return MemberRuntime(
            rows,
            self.task,
            self.backbone,
            self.recipe,
            self.embedding,
            self.encoders,
            self.generated_features.combined_count,
        )

    def make_query_batch(self, x: Tensor) -> QueryBatch:
        """Return the queries with their generated features.

        A duplicate of a training row gets that row's out-of-fold group encodings. Otherwise a
        kernel would not recognize it.
        """
        features = self.generated_features.transform_queries(x)
        if self.generated_features.group_encodings:
            keys, order = self._sorted_row_hashes
            positions, is_duplicate = find_keys(keys, hash_rows(x))
            combined = slice(-self.generated_features.combined_count, None)
            row_indices = order[positions[is_duplicate]]
            features[is_duplicate, combined] = self.runtime.rows.x[row_indices, combined].to(
                features
            )
        return QueryBatch(self.runtime, features)

    def predict(self, x: Tensor, options: PredictOptions = DEFAULT_OPTIONS) -> P:
        elements_per_row = max(x.shape[1], len(self.members) * self.rows.n_classes)
        blocks = x.split(compute_block_size(elements_per_row))
        predictions = []
        for block in blocks:
            predictions.append(self._predict_block(block))
            options.report_progress("Predicting", len(predictions), len(blocks))
        return concatenate_predictions(predictions)

    def get_children(self) -> Sequence[Predictor[Any]]:
        return []

    def replace_children(self, children: Sequence[Predictor[Any]]) -> Self:
        return self

    def validate_state(self) -> None:
        row_count = len(self.rows.x)
        lengths = {len(self.rows.y), len(self.rows.weight), len(self.source_indices)}
        if lengths != {row_count} or len(self.weights) != len(self.members):
            raise ValueError(f"the arrays of an ensemble of {row_count} rows differ in length")
        if self.rows.n_classes:
            check_indices(self.rows.y, self.rows.n_classes, "y")
        for member in self.members:
            member.validate_state(row_count)

    @cached_property
    def _sorted_row_hashes(self) -> tuple[Tensor, Tensor]:
        """The hashes of `rows`, and the index of each."""
        return hash_rows(self.rows.x).sort(stable=True)

    def _predict_block(self, x: Tensor) -> P:
        outputs = self._combine_outputs(predict_members(self.members, self.make_query_batch(x)))
        for effects in self.group_effects:
            outputs = outputs + effects.look_up_effects(x)
        prediction: Any = self.task.make_prediction(outputs)
        if self.duplicate_counts is not None:
            return self.duplicate_counts.correct_prediction(x, prediction)  # type: ignore[return-value]
        return prediction

    def _combine_outputs(self, outputs: Tensor) -> Tensor:
        """BETA's encoders alone have a combination rule of their own. Other members are stacked."""
        if self.encoders is not None and all(map(_uses_encoder, self.members)):
            return self.encoders.labels.combine_outputs(outputs, self.rows)
        return torch.tensordot(outputs.new_tensor(self.weights), outputs, 1)


def _uses_encoder(member: Member) -> bool:
    return isinstance(member, ContextMember) and member.view_index not in FEATURE_VIEWS
