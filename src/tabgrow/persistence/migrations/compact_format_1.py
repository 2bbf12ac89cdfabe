"""Convert a compact model from format 1 to format 2. This module must not import PyTorch."""

from typing import Any

from tabgrow.persistence.migrations.columns import migrate_schema


def migrate_compact_model(stored: dict[str, Any]) -> dict[str, Any]:
    """Convert the columns, and add the fidelity metrics that format 1 did not measure."""
    fidelity = stored["fidelity"] | {"class_agreement": [], "column_loss": []}
    return stored | {"schema": migrate_schema(stored["schema"]), "fidelity": fidelity}
