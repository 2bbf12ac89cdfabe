"""Fit an ensemble: split, fit each applicable candidate, stack, prune, add the validation rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from tabgrow.backbones.duplicates import merge_duplicate_rows
from tabgrow.backbones.protocol import Backbone, Support
from tabgrow.ensemble.candidates.bounded_context import (
    OneVsRestContext,
    RawContexts,
    RefinedContext,
    SampleContext,
)
from tabgrow.ensemble.candidates.concurrent import ConcurrentCandidate, fit_concurrently
from tabgrow.ensemble.candidates.encoders import Encoders, EncodersOnly
from tabgrow.ensemble.candidates.forest import RandomizedTrees
from tabgrow.ensemble.candidates.global_context import (
    GlobalContext,
    LocalContexts,
    RefinedGlobalContext,
)
from tabgrow.ensemble.candidates.networks import Networks
from tabgrow.ensemble.candidates.state import Candidate, FitState, Validation
from tabgrow.ensemble.candidates.trees import BoostedTrees
from tabgrow.ensemble.context_member import ContextMember
from tabgrow.ensemble.cross_stacking import add_cross_validated_members
from tabgrow.ensemble.duplicate_counts import fit_duplicate_counts
from tabgrow.ensemble.ensemble import Ensemble
from tabgrow.ensemble.options import FitOptions
from tabgrow.ensemble.planning import check_backbone_limits, limit_recipe, make_plan
from tabgrow.ensemble.runtime import FEATURE_VIEWS, RAW_VIEW
from tabgrow.features.generated import GeneratedFeatures
from tabgrow.features.search import search_features
from tabgrow.features.target_encoding import fit_target_encodings
from tabgrow.tasks.protocol import Task

# They are fitted in this order, and adjacent concurrent ones together.
# The first applicable one is never pruned.
CANDIDATES: list[Candidate] = [
    GlobalContext(),
    RawContexts(),
    RefinedGlobalContext(),
    BoostedTrees(),
    Networks(),
    RandomizedTrees(),
    LocalContexts(),
    RefinedContext(),
    OneVsRestContext(),
    SampleContext(),
    Encoders(),
    EncodersOnly(),
]


class EnsembleFit(NamedTuple):
    ensemble: Ensemble
    validation: Validation | None  # None: no rows were held out


def fit_ensemble(
    rows: Support, task: Task[Any], backbone: Backbone, options: FitOptions
) -> EnsembleFit:
    unique_rows, source_indices = deduplicate_rows(rows)
    recipe = limit_recipe(options.recipe, unique_rows, backbone.limits)
    options = options._replace(recipe=recipe)
    generator = Generator().manual_seed(options.seed)
    plan = make_plan(unique_rows, backbone, options, generator)

    features = GeneratedFeatures()
    if plan.strategy != "encoders_only":
        features = GeneratedFeatures(fit_target_encodings(unique_rows, plan.train_indices))
        if recipe.combinations and backbone.limits.columns is None:
            features = search_features(unique_rows, plan.train_indices, features)
    member_rows = features.transform_training_rows(unique_rows)
    check_backbone_limits(member_rows, task, backbone.limits, recipe)

    state = FitState(member_rows, task, backbone, options, plan, generator, features.combined_count)
    weights = add_cross_validated_members(state, _fit_candidates(state))
    context_members = [each for each in state.final_members if isinstance(each, ContextMember)]
    routed_views = {member.view_index for member in context_members if member.router is not None}
    views = {member.view_index for member in context_members}
    ensemble = Ensemble(
        task,
        unique_rows,
        source_indices,
        backbone,
        recipe,
        features,
        state.final_members,
        weights,
        embedding=state.embedding if RAW_VIEW in routed_views else None,
        encoders=state.encoders if views - FEATURE_VIEWS else None,
    )
    ensemble = add_duplicate_counts(ensemble, rows)
    return EnsembleFit(ensemble, state.get_stacking().validation)


def deduplicate_rows(rows: Support) -> tuple[Support, Tensor]:
    """Return the unique rows with summed relative weights, and the index of each in `rows`."""
    arrays = (tensor.cpu().numpy() for tensor in (rows.x, rows.y, rows.weight))
    first_indices, summed_weight = merge_duplicate_rows(*arrays)
    weight = torch.as_tensor(summed_weight / summed_weight.mean()).to(rows.x).clamp(min=1e-12)
    indices = torch.as_tensor(first_indices, device=rows.x.device)
    return replace(rows, x=rows.x[indices], y=rows.y[indices], weight=weight), indices


def add_duplicate_counts(ensemble: Ensemble, rows: Support) -> Ensemble:
    """`rows` are the training rows with duplicates."""
    if rows.n_classes and (counts := fit_duplicate_counts(rows, ensemble)):
        ensemble = replace(ensemble, duplicate_counts=counts)
    return ensemble


def _fit_applicable_candidates(state: FitState) -> Iterator[tuple[Candidate, list[Any]]]:
    """It is lazy, since whether a candidate applies depends on the fits that precede it."""
    batches = groupby(CANDIDATES, lambda candidate: isinstance(candidate, ConcurrentCandidate))
    for is_concurrent, batch in batches:
        applicable: Iterator[Any] = (each for each in batch if each.is_applicable(state))
        if is_concurrent:
            candidates = list(applicable)
            yield from zip(candidates, fit_concurrently(state, candidates), strict=True)
        else:
            yield from ((each, each.fit_members(state)) for each in applicable)


def _fit_candidates(state: FitState) -> list[float]:
    """Fill `state.final_members`, and return their weights."""
    for candidate, members in _fit_applicable_candidates(state):
        if members:
            state.add_fit(candidate, members)
    weighted_fits = zip(state.fits, state.get_stacking().weights, strict=True)
    retained_fits = [(fit, weight) for fit, weight in weighted_fits if weight > 0]
    member_weights: list[float] = []
    for candidate, group in groupby(retained_fits, lambda entry: entry[0].candidate):
        fits, weights = zip(*group, strict=True)
        members = [member for fit in fits for member in fit.members]
        members = candidate.finalize_members(state, members, sum(weights))
        state.final_members += members
        if not candidate.is_stacked_by_member:
            weights = (weights[0] / len(members),) * len(members)
        member_weights += weights
    return member_weights
