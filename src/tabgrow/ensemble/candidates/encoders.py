"""Candidates that predict from the outputs of BETA's trained encoders."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

from torch import Tensor

from tabgrow.backbones.adapters.class_recipe import ClassMethod
from tabgrow.ensemble.candidates.state import Candidate, FitState, Validation
from tabgrow.ensemble.context_member import ContextMember
from tabgrow.ensemble.encoders.encoder_ensemble import EncoderEnsemble
from tabgrow.ensemble.encoders.input_scaler import InputScaler
from tabgrow.ensemble.encoders.training import Checkpoint, sample_contexts, train_encoders
from tabgrow.ensemble.member import Member
from tabgrow.ensemble.options import TRAINING_DEADLINE
from tabgrow.ensemble.recipe import LOW_NOISE_FRACTION
from tabgrow.ensemble.routing import partition_contexts
from tabgrow.ensemble.runtime import Partition

ENCODER_PRIOR_WEIGHT = 0.15  # beside a global context; beside bounded contexts it is 0
NEIGHBOR_PARTITION_ROWS = 4000  # in a partition of soft nearest neighbors
NEIGHBOR_PARTITION_OVERLAP = 2


class Encoders(Candidate[ContextMember]):
    """Encoders that are stacked with the backbone's members."""

    member_type: ClassVar[type[Member]] = ContextMember

    def is_applicable(self, state: FitState) -> bool:
        if state.strategy != "stacked":
            return False
        if state.solve is None:
            return True
        # On a noisy table, encoders do not lower the loss.
        has_time = not state.deadline.is_expired(TRAINING_DEADLINE)
        return has_time and state.compute_unexplained_fraction() < LOW_NOISE_FRACTION

    def get_prior_weight(self, state: FitState) -> float:
        return ENCODER_PRIOR_WEIGHT if state.solve else 0.0

    def fit_members(self, state: FitState) -> list[ContextMember]:
        time_fraction = 2 * TRAINING_DEADLINE if state.solve else TRAINING_DEADLINE
        state.encoders = _train_encoders(state, "none", time_fraction).encoders
        members = _make_members(state, state.train_indices)
        if state.solve is None:  # `RawContexts` left the time before the deadline to training
            raw_fit = state.fits[0]
            state.fits[0] = raw_fit._replace(members=state.build_members(raw_fit.members))
        return members

    def finalize_members(
        self, state: FitState, members: list[ContextMember], weight: float
    ) -> list[ContextMember]:
        return _make_members(state, state.all_indices)


class EncodersOnly(Candidate[ContextMember]):
    """BETA as in its paper. An output code needs every encoder, so no member is pruned."""

    member_type: ClassVar[type[Member]] = ContextMember

    def is_applicable(self, state: FitState) -> bool:
        return state.strategy == "encoders_only"

    def get_prior_weight(self, state: FitState) -> float:
        return 1

    def fit_members(self, state: FitState) -> list[ContextMember]:
        """With too many classes, the validation loss decides between a code and an output head."""
        methods = _list_class_methods(state)
        if len(state.validation_indices):
            checkpoints = [
                _train_encoders(state, method, 2 * TRAINING_DEADLINE * number / len(methods))
                for number, method in enumerate(methods, 1)
            ]
            best = min(checkpoints, key=lambda checkpoint: checkpoint.loss)
            state.encoders = best.encoders
            outputs = best.validation_outputs.double()
            state.encoder_validation = Validation(state.validation_indices, outputs)
        else:
            state.encoders = _initialize_encoders(state, methods[0])
        return _make_members(state, state.all_indices)

    def finalize_members(
        self, state: FitState, members: list[ContextMember], weight: float
    ) -> list[ContextMember]:
        return state.budget.build_members(state.make_runtime(), members)


def _list_class_methods(state: FitState) -> list[ClassMethod]:
    classes, recipe = state.recipe.classes, state.recipe.encoders
    assert recipe is not None
    max_classes = classes.get_max_classes(state.backbone.limits.classes)
    if state.rows.n_classes <= max_classes or recipe.through == "vote":
        return ["none"]
    if recipe.kind != "mlp":  # an output head needs encoded rows
        return ["codes"]
    return ["codes", "head"] if classes.method == "choose" else [classes.method]


def _initialize_encoders(state: FitState, method: ClassMethod) -> EncoderEnsemble:
    rows, recipe = state.rows, state.recipe.encoders
    assert recipe is not None
    scaler = None
    if recipe.kind == "mlp":
        scaler = InputScaler.from_features(rows.x[state.train_indices], rows.categorical)
    classes = replace(state.recipe.classes, method=method)
    return EncoderEnsemble(rows, scaler, state.backbone, recipe, classes, state.generator)


def _train_encoders(state: FitState, method: ClassMethod, time_fraction: float) -> Checkpoint:
    return train_encoders(
        _initialize_encoders(state, method),
        state.rows,
        state.task,
        state.train_indices,
        state.validation_indices,
        state.backbone,
        state.generator,
        state.options.report_progress,
        partial(state.deadline.is_expired, time_fraction),
    )


def _make_members(state: FitState, row_indices: Tensor) -> list[ContextMember]:
    """Return one member for each encoder of `state.encoders`."""
    assert state.encoders is not None
    rows, recipe, generator = state.rows, state.encoders.recipe, state.generator
    views = state.encoders.make_views(rows, state.backbone)
    if recipe.through == "backbone":
        selections = sample_contexts(views, recipe, row_indices, recipe.context_rows, generator)
        return [
            ContextMember([Partition(selection)], view_index=index)
            for index, selection in enumerate(selections)
        ]
    members = []
    for index, view in enumerate(views):
        points = view.encode(rows.x.double()).float().double()
        router, selections = partition_contexts(
            rows,
            row_indices,
            points,
            NEIGHBOR_PARTITION_ROWS,
            NEIGHBOR_PARTITION_OVERLAP,
            generator,
        )
        partitions = [Partition(selection, context={}) for selection in selections]
        members.append(ContextMember(partitions, router, index))
    return members
