"""Apply the `roles` of `update` and `grow` to columns that the training data has already."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from tabgrow.data import exclusions
from tabgrow.data.column_types import Role
from tabgrow.data.ingestion import change_role
from tabgrow.data.schema import resolve_role_overrides
from tabgrow.data.stored_column import StoredColumn
from tabgrow.data.training_data import TrainingData


def apply_roles(
    data: TrainingData, overrides: Mapping[str, Role], protected: Collection[str]
) -> TrainingData:
    """Convert each column to its new role.

    Hashes cannot be converted. Such a column starts empty, or raises an error if it is `protected`.
    """
    changed = []
    for name, column in data.columns.items():
        spec, role = column.spec, overrides.get(name)
        if column.values is None:
            continue
        if role is None:
            # The user's group or time replaces an inferred one.
            if (
                spec.is_group_or_time
                and not spec.user_specified
                and spec.role in overrides.values()
            ):
                changed.append(replace(column, spec=spec.remove_group_or_time_role()))
            continue
        converted = change_role(replace(column, exclusion=None), role)
        if converted is None and name in protected:
            raise ValueError(
                f"The model stores {name!r} as {spec.role!r}, which cannot be converted to "
                f"{role!r}. `drop` the column, and then give it the new role here."
            )
        emptied = replace(StoredColumn.from_exclusion(name, exclusions.EMPTY), stage=column.stage)
        changed.append(converted or emptied)
    data = data.replace_columns(changed)
    declared = {
        name: column.spec.role
        for name, column in data.columns.items()
        if column.spec.user_specified
    }
    resolve_role_overrides(
        declared | dict(overrides), [*declared, *overrides.keys() - declared.keys()]
    )
    return data
