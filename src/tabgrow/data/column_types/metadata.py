"""Columns that are not encoded as features."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pyarrow as pa

from tabgrow.data.column_types.base import Column, Role, UnscaledFeatures
from tabgrow.data.exclusions import ExclusionReason


@dataclass
class _FeaturelessColumn(Column):
    feature_count: ClassVar[int] = 0

    def encode_strings(self, text: pa.Array, value_format: str | None = None) -> UnscaledFeatures:
        return np.empty((len(text), 0))

    def encode_stored(self, values: pa.Array) -> UnscaledFeatures:
        return np.empty((len(values), 0))


@dataclass(kw_only=True)
class IdColumn(_FeaturelessColumn):
    """A column that identifies rows."""

    value_type: ClassVar[Role] = "id"
    is_hashed: ClassVar[bool] = True
    description: ClassVar[str] = "identifies a row; stored as hashes"

    salt: str = ""  # empty in a schema, which does not need the hashes


@dataclass
class IgnoredColumn(_FeaturelessColumn):
    value_type: ClassVar[Role] = "ignored"

    reason: ExclusionReason

    @property
    def description(self) -> str:
        return self.reason.description

    @property
    def exclusion(self) -> ExclusionReason:
        return self.reason


@dataclass
class DeclaredColumn(_FeaturelessColumn):
    """A column to which the user gave a role, but of which no value has been parsed yet."""

    description: ClassVar[str] = ""

    declared_role: Role

    @property
    def value_type(self) -> Role:
        return self.declared_role
