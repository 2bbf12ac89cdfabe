"""One class for each type of column, which encodes that column's values as features."""

from tabgrow.data.column_types.base import Column, Role
from tabgrow.data.column_types.categorical import (
    UNKNOWN_CATEGORY_CODE,
    CategoricalColumn,
    CategoryColumn,
    HashedCategoryColumn,
)
from tabgrow.data.column_types.continuous import ContinuousColumn, DateColumn, NumberColumn
from tabgrow.data.column_types.metadata import DeclaredColumn, IdColumn, IgnoredColumn
from tabgrow.data.column_types.text import TextColumn, VocabularyTextColumn

__all__ = [
    "UNKNOWN_CATEGORY_CODE",
    "CategoricalColumn",
    "CategoryColumn",
    "Column",
    "ContinuousColumn",
    "DateColumn",
    "DeclaredColumn",
    "HashedCategoryColumn",
    "IdColumn",
    "IgnoredColumn",
    "NumberColumn",
    "Role",
    "TextColumn",
    "VocabularyTextColumn",
]
