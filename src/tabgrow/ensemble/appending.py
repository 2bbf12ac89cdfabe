"""Append rows to a large ensemble without fitting its kernels again."""

from dataclasses import replace

import torch
from torch import Tensor

from tabgrow.backbones.duplicates import hash_rows
from tabgrow.backbones.protocol import ScalableBackbone, Support
from tabgrow.ensemble.context_member import ContextMember, is_global_member
from tabgrow.ensemble.ensemble import Ensemble
from tabgrow.ensemble.fitting import add_duplicate_counts, deduplicate_rows
from tabgrow.ensemble.member import Member
from tabgrow.features.generated import GeneratedFeatures
from tabgrow.utils.threads import parallel_map


def append_rows(previous: Ensemble, rows: Support) -> Ensemble | None:
    """Return an ensemble of `rows`, which include those of `previous`.

    Return None if that needs a refit, or if the table is small enough that a refit is fast.
    """
    if not _supports_appending(previous):
        return None
    unique_rows, source_indices = deduplicate_rows(rows)
    previous_keys, keys = _hash_labelled_rows(previous.rows), _hash_labelled_rows(unique_rows)
    all_indices = torch.arange(len(keys), device=keys.device)
    features = previous.generated_features.refit_encodings(unique_rows)
    has_same_features = _list_encodings(features) == _list_encodings(previous.generated_features)
    if not has_same_features or not torch.isin(previous_keys, keys).all():
        return None

    order = keys.argsort()
    new_indices = order[torch.searchsorted(keys[order], previous_keys)]
    ensemble = replace(
        previous,
        rows=unique_rows,
        source_indices=source_indices,
        generated_features=features,
        duplicate_counts=None,
    )
    ensemble = _replace_members(ensemble, [m.reindex_rows(new_indices) for m in previous.members])
    added_indices = all_indices[~torch.isin(keys, previous_keys)]
    runtime = ensemble.runtime
    extended = parallel_map(
        lambda member: member.add_rows(runtime, added_indices), ensemble.members
    )
    members = [member for member in extended if member is not None]
    if len(members) < len(extended):
        return None
    return add_duplicate_counts(_replace_members(ensemble, members), rows)


def _supports_appending(ensemble: Ensemble) -> bool:
    return (
        len(ensemble.rows.y) > ensemble.recipe.whole_rows
        and is_global_member(ensemble.members[0])
        and not ensemble.group_effects
        and isinstance(ensemble.runtime.raw_backbone, ScalableBackbone)
        and all(member.is_built for member in ensemble.members)
    )


def _hash_labelled_rows(rows: Support) -> Tensor:
    return hash_rows(torch.column_stack([rows.x, rows.y.float()]))


def _list_encodings(features: GeneratedFeatures) -> list[tuple[int, int]]:
    """Return the source feature and the width of each target encoding."""
    return [(each.feature_index, each.level_values.shape[1]) for each in features.target_encodings]


def _replace_members(ensemble: Ensemble, members: list[Member]) -> Ensemble:
    """The routing embedding shares the global context, which is the first member's."""
    global_member = members[0]
    assert isinstance(global_member, ContextMember)
    embedding = ensemble.embedding
    if embedding is not None:
        embedding = embedding._replace(partition=global_member.partitions[0])
    return replace(ensemble, members=members, embedding=embedding)
