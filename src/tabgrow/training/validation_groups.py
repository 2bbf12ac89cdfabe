"""Group a stage's dependent rows, so that they cannot bias cross-validation upward."""

import numpy as np
import torch
from torch import Tensor

from tabgrow.adaptation.rows import FOLD_COUNT, ValidationGroups
from tabgrow.adaptation.stage_rows import StageRows
from tabgrow.backbones.duplicates import find_duplicate_groups
from tabgrow.backbones.protocol import Support
from tabgrow.ensemble.splitting import assign_folds
from tabgrow.predictors.groups import infer_groups
from tabgrow.training.model import Model

MIN_ENTITY_COUNT = 2 * FOLD_COUNT
TIME_BINS_PER_FOLD = 4


def find_validation_groups(base: Model, rows: StageRows, classes: Tensor) -> ValidationGroups:
    """Group by entity if there are enough, else by time bin, else by duplicate rows.

    The stage's group and time columns take precedence over those of `base` and inferred ones.
    """
    x = torch.cat([rows.base_features, rows.new_features], 1)
    time = rows.time
    entity_ids = None
    if rows.group.isfinite().any():
        # A row without a group is a group by itself, with a negative code that no other has.
        singleton_codes = -1 - torch.arange(len(x), device=x.device)
        codes = rows.group.where(rows.group.isfinite(), singleton_codes)
        entity_ids = codes.unique(return_inverse=True)[1]
    elif not time.isfinite().any():
        entity_ids = _infer_entity_ids(base, rows, x, classes)
        time_index = base.schema.find_role_feature("time")
        if time_index is not None:
            time = x[:, time_index].double()

    if entity_ids is not None and len(entity_ids.unique()) >= MIN_ENTITY_COUNT:
        return _make_random_folds(entity_ids)
    unique_times, time_ranks = time.nan_to_num(-torch.inf).unique(return_inverse=True)
    if len(unique_times) >= FOLD_COUNT:
        return _make_time_folds(time_ranks)
    return _make_random_folds(find_duplicate_groups(x, classes))


def _infer_entity_ids(base: Model, rows: StageRows, x: Tensor, classes: Tensor) -> Tensor | None:
    """Return each row's entity, by the groups of `base` or those detected in `x`; or None."""
    detector = base.groups
    if detector is None:
        new_categorical = base.categorical.new_tensor(rows.schema.categorical)
        categorical = torch.cat([base.categorical, new_categorical])
        weight = torch.ones_like(x[:, 0])
        n_classes = int(classes.max()) + 2  # at least 1, even if no row is labelled
        support = Support(x, classes.clamp(min=0), weight, categorical, n_classes)
        detector = infer_groups(support, [*base.schemas, rows.schema], None)
    return None if detector is None else detector.assign_group_ids(x)


def _make_random_folds(keys: Tensor) -> ValidationGroups:
    """Number the groups of equal `keys` by first occurrence, which is random as the rows are."""
    _, first_indices, inverse = np.unique(
        keys.cpu().numpy(), return_index=True, return_inverse=True
    )
    group_ids = keys.new_tensor(first_indices.argsort().argsort()[inverse])
    independent_indices = keys.new_tensor(np.sort(first_indices))
    return ValidationGroups(group_ids, assign_folds(group_ids, FOLD_COUNT), independent_indices)


def _make_time_folds(time_ranks: Tensor) -> ValidationGroups:
    """The groups are equal-frequency time bins, and each fold is a run of consecutive bins."""
    row_count = len(time_ranks)
    counts = time_ranks.bincount()
    earlier_counts = (counts.cumsum(0) - counts)[time_ranks]
    time_bins = earlier_counts * FOLD_COUNT * TIME_BINS_PER_FOLD // row_count
    group_ids = time_bins.unique(return_inverse=True)[1]
    fold_ids = group_ids * FOLD_COUNT // (group_ids.max() + 1)
    return ValidationGroups(group_ids, fold_ids, torch.arange(row_count, device=time_ranks.device))
