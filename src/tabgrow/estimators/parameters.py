"""Document the constructor parameters, convert them for model files, and keep `roles` current."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from tabgrow.data.column_types import Role
from tabgrow.data.names import find_columns
from tabgrow.data.targets import Target
from tabgrow.estimators.class_weight import serialize_class_weight

SINGLE_COLUMN_ROLES = {"id", "group", "time"}

PARAMETERS_DOC = """\
Parameters
----------
mode : {"auto", "best", "instant", "beta"} or Recipe, default="auto"
    "auto" stacks contexts of the frozen backbone, and on large tables trees and networks.
    "best" adds more of each, and encoders if they lower the validation loss. "instant" only
    tunes the backbone briefly. "beta" trains BETA's encoders through the backbone.
backbone : str or Backbone, default="builtin"
    The in-context model: "builtin", "tabpfn-v1", "tabpfn-v2" or "tabicl-v2". The last three
    download their upstream weights; "tabpfn-v2:FILE" reads a local checkpoint instead.
roles : dict or None, default=None
    Roles by column name: "number", "category", "date", "text", "group", "time", "id" or
    "ignored". The roles of the other columns are inferred.
time_limit : float or None, default=None
    The time budget of `fit` in seconds. Optional steps are skipped as it runs out.
device : str, default="cpu"
    "cpu", "cuda" or "cuda:N".
n_jobs : int or None, default=None
    The number of threads. None follows PyTorch's setting, which by default is the number of
    physical cores. -1 uses all cores that are available to the process.
random_state : int, RandomState or None, default=0
    The seed. The same rows, in any order, and the same seed give the same model.
verbose : bool, default=False
    Whether to show a progress bar on standard error."""

ATTRIBUTES_DOC = """\
n_features_in_ : int
    The number of columns, including ignored ones.
feature_names_in_ : ndarray of shape (n_features_in_,)
    The column names. Defined only if `X` had column names.
feature_importances_ : ndarray of shape (n_features_in_,)
    Permutation importances that sum to 1. They are computed on each access.
roles_ : dict of str to str
    The role of each column.
set_aside_ : dict of str to str
    The reason for which each ignored column is not used.
growth_ : GrowthReport
    The columns that the last `grow` added, and their validated gain. Defined only after `grow`.
change_ : Change
    The rows and columns that changed. Defined only after `update`, `forget` or `drop`."""


def serialize_parameters(parameters: Mapping[str, Any], target: Target) -> dict[str, Any]:
    """Return the parameters that a model file stores, with None for those that are not JSON."""
    mode = parameters.get("mode")
    backbone = parameters.get("backbone")
    roles = parameters.get("roles")
    time_limit = parameters.get("time_limit")
    random_state = parameters["random_state"]
    return {
        "mode": mode if isinstance(mode, str) else None,
        "backbone": backbone if isinstance(backbone, str) else None,
        "roles": roles and list(roles.items()),
        "time_limit": time_limit and float(time_limit),
        "random_state": int(random_state) if isinstance(random_state, Integral) else None,
        "class_weight": serialize_class_weight(parameters.get("class_weight"), target),
    }


def merge_roles(roles: Mapping[str, Role] | None, overrides: Mapping[str, Role]) -> dict[str, Role]:
    """Return `roles` with `overrides`. A role that only one column can have is reassigned."""
    reassigned = SINGLE_COLUMN_ROLES.intersection(overrides.values())
    remaining = {name: role for name, role in (roles or {}).items() if role not in reassigned}
    return remaining | dict(overrides)


def rename_roles(
    roles: Mapping[str, Role] | None, old_names: Sequence[str], new_names: Mapping[str, str]
) -> dict[str, Role] | None:
    """Return `roles` under the columns' new names, or None if no role remains.

    `old_names` are the model's columns. `new_names` maps each one that remains to its new name.
    """
    roles_by_name = {str(name): role for name, role in (roles or {}).items()}
    renamed = {
        new_names[old_names[index]]: roles_by_name[name]
        for name, index in find_columns(list(roles_by_name), old_names).items()
        if old_names[index] in new_names
    }
    return renamed or None
