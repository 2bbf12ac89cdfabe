"""The interface that all column types share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tabgrow.data.exclusions import ExclusionReason
from tabgrow.data.names import format_names
from tabgrow.data.pii import contains_pii
from tabgrow.data.text.encoder import TextEncoder
from tabgrow.utils.diagnostics import UnparsableValueWarning, emit_warning

Role = Literal["number", "category", "date", "text", "group", "time", "id", "ignored"]

type UnscaledFeatures = NDArray[np.floating[Any]]  # (row, feature)


@dataclass
class Column(ABC):
    """The specification of one column: how its values are parsed and encoded as features."""

    storage_type: ClassVar[pa.DataType] = pa.large_string()  # of its values in the training data
    is_hashed: ClassVar[bool] = False  # whether each value is stored as one hash

    name: str
    _: KW_ONLY
    user_specified: bool = False  # whether the role was given rather than inferred

    @property
    @abstractmethod
    def value_type(self) -> Role:
        """The role without regard to "group" and "time": a time is a "number" or a "date"."""

    @property
    @abstractmethod
    def feature_count(self) -> int: ...

    @property
    @abstractmethod
    def description(self) -> str:
        """A short summary for reports."""

    @abstractmethod
    def encode_strings(self, text: pa.Array, value_format: str | None = None) -> UnscaledFeatures:
        """Return the features of a table's strings, with NaN for missing values.

        `value_format` is the decimal separator or date order of the file that `text` is from. It
        takes precedence over the fitted one.
        """

    @abstractmethod
    def encode_stored(self, values: pa.Array) -> UnscaledFeatures:
        """Return the features of `values` from the training data, which have `storage_type`."""

    @property
    def role(self) -> Role:
        """The role that `roles_` shows."""
        return self.value_type

    @property
    def is_group_or_time(self) -> bool:
        return self.role in ("group", "time")

    @property
    def exclusion(self) -> ExclusionReason | None:
        """Why the column is ignored, if it is."""
        return None

    @property
    def value_format(self) -> str:
        """The fitted decimal separator or date order, or "" if there is none."""
        return ""

    @property
    def text_encoder(self) -> TextEncoder | None:
        return None

    @property
    def ordered_categories(self) -> list[str] | None:
        """The categories in ascending order, or None unless the column is ordinal."""
        return None

    @property
    def accepts_raw_numbers(self) -> bool:
        """Whether the values of a numeric array are this column's values without conversion."""
        return False

    @property
    def preserves_magnitude(self) -> bool:
        """Whether the original values can be recovered from the schema's origins and scales."""
        return True

    @property
    def encoding_signature(self) -> tuple[object, ...]:
        """What must be equal for two columns to derive the same features from stored values."""
        return self.role, self.is_hashed, self.ordered_categories

    def remove_group_or_time_role(self) -> Self:
        """Return the column as an ordinary feature."""
        return self

    def remove_text_features(self) -> Self:
        """Return the column with only the length of a text, or only the code of a category."""
        return self


def encode_unique_values(
    text: pa.Array, encode: Callable[[pa.Array], UnscaledFeatures]
) -> UnscaledFeatures:
    """Call `encode` on the unique non-null strings, and return the features of every row."""
    encoded = text.dictionary_encode()
    features = encode(encoded.dictionary)
    missing_row = np.full(features.shape[1], np.nan, features.dtype)
    indices = np.asarray(encoded.indices.fill_null(len(features)))
    return np.vstack([features, missing_row])[indices]


def warn_of_invalid_values(name: str, expected: str, values: pa.Array) -> None:
    """Warn that column `name` treats `values` as missing. PII is not shown."""
    if displayed := sorted(values.filter(~contains_pii(values)).to_pylist()):
        emit_warning(
            f"Column {name!r} holds {expected}, so {format_names(displayed)} count as missing.",
            UnparsableValueWarning,
        )
