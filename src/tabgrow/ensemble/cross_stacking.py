"""Stack a small table's contexts with a forest and networks, by cross-validation.

A validation set of such a table would be too small to weight them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tabgrow.backbones.duplicates import hash_rows
from tabgrow.ensemble.candidates.networks import fit_network_member
from tabgrow.ensemble.candidates.state import FitState
from tabgrow.ensemble.forest_member import ForestMember
from tabgrow.ensemble.networks.member import NetworkMember
from tabgrow.ensemble.networks.training import NetworkRows
from tabgrow.ensemble.options import BUILDING_DEADLINE, TRAINING_DEADLINE
from tabgrow.ensemble.sampling import shuffle_indices
from tabgrow.ensemble.splitting import assign_folds
from tabgrow.utils.threads import parallel_map

MIN_ROWS = 200
PRIOR_WEIGHTS = {"contexts": 0.72, "forest": 0.16, "network": 0.12}
STACKING_PENALTY = 40.0  # in units of one row's loss
PROGRESS_LABEL = "Cross-validating members"


class _Fold(NamedTuple):
    outputs: dict[str, Tensor]  # (held-out row, output) for each key of `PRIOR_WEIGHTS`
    network: NetworkMember | None


def add_cross_validated_members(state: FitState, context_weights: list[float]) -> list[float]:
    """Extend `state.final_members`, and return the weights of them all."""
    if not _is_applicable(state):
        return context_weights
    fold_count = state.recipe.stacking_folds
    fold_ids = _assign_fold_ids(state)

    def report_fold(fold: _Fold | None, count: int) -> _Fold | None:
        state.options.report_progress(PROGRESS_LABEL, count, fold_count)
        return fold

    results = parallel_map(
        lambda index: _fit_fold(state, fold_ids == index, state.options.seed + index),
        range(fold_count),
        report_fold,
        state.backbone.limits.at_once,
    )
    folds = [fold for fold in results if fold is not None]
    if len(folds) < fold_count:
        return context_weights

    names = list(folds[0].outputs)
    outputs = torch.stack([torch.cat([fold.outputs[name] for fold in folds]) for name in names])
    priors = [PRIOR_WEIGHTS[name] / sum(map(PRIOR_WEIGHTS.__getitem__, names)) for name in names]
    rows = state.rows.select_rows(fold_ids.argsort(stable=True))
    stacked = state.task.fit_stacking_weights(outputs, rows, priors, STACKING_PENALTY)
    weights = dict(zip(names, stacked, strict=True))

    member_weights = [weights["contexts"] * weight for weight in context_weights]
    if forest_weight := weights.get("forest"):
        rows, tree_count = state.make_runtime().base_rows, state.recipe.forest_trees
        state.final_members.append(ForestMember.from_rows(rows, tree_count, state.options.seed))
        member_weights.append(forest_weight)
    if network_weight := weights.get("network"):
        state.final_members += [fold.network for fold in folds if fold.network is not None]
        member_weights += [network_weight / fold_count] * fold_count
    return member_weights


def _is_applicable(state: FitState) -> bool:
    recipe = state.recipe
    return (
        recipe.stacking_folds > 1
        and bool(recipe.forest_trees or recipe.networks)
        and state.strategy == "backbone_only"
        and len(state.rows.y) <= recipe.whole_rows
        and len(hash_rows(state.rows.x).unique()) >= max(MIN_ROWS, recipe.stacking_folds)
        and not state.deadline.is_expired(TRAINING_DEADLINE)
    )


def _assign_fold_ids(state: FitState) -> Tensor:
    """Rows that differ only in their label stay together, or each would contradict the other."""
    keys, group_ids = hash_rows(state.rows.x).unique(return_inverse=True)
    shuffled_ids = shuffle_indices(state.all_indices[: len(keys)], state.generator)[group_ids]
    return assign_folds(shuffled_ids, state.recipe.stacking_folds)


@torch.no_grad()
def _fit_fold(state: FitState, is_held_out: Tensor, seed: int) -> _Fold | None:
    """One context represents all of the table's. Return None if the time limit is near."""
    if state.deadline.is_expired(BUILDING_DEADLINE):
        return None
    recipe, task, runtime = state.recipe, state.task, state.make_runtime()
    rows, held_out_rows = (runtime.base_rows.select_rows(m) for m in (~is_held_out, is_held_out))
    x = held_out_rows.x.double()
    backbone = runtime.raw_backbone
    context_outputs = backbone.predict(rows, backbone.build_context(rows), x).double()
    outputs = {"contexts": task.normalize_outputs(context_outputs)}
    if recipe.forest_trees:
        tree_count = math.ceil(recipe.forest_trees / 4)
        outputs["forest"] = ForestMember.from_rows(rows, tree_count, seed).predict_outputs(x)
    network = None
    if recipe.networks is not None:
        network = fit_network_member(
            NetworkRows.from_support(rows),
            held_out_rows,
            recipe.networks,
            seed,
            lambda losses: state.deadline.is_expired(BUILDING_DEADLINE),
        )
        outputs["network"] = network.predict_outputs(x)
    return _Fold({name: task.clamp_outputs(each) for name, each in outputs.items()}, network)
