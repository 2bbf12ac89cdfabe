"""Convert a model's explanations to the output table of `tabgrow explain`."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from tabgrow.data.frame import Frame
from tabgrow.io.predictions import (
    append_output_columns,
    compute_explanation_columns,
    drop_passthrough_columns,
)

INFLUENTIAL_ROW_COUNT = 3
CONTRIBUTION_PREFIX = "from_"


class ExplanationTableBuilder:
    """Explains one block of rows per call. For a classifier, it explains the predicted class."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.absolute_contribution_sums: Counter[str] = Counter()  # by column, over all blocks

    def __call__(self, frame: Frame, passthrough: pa.Table) -> pa.Table:
        frame = drop_passthrough_columns(self.model, frame, passthrough.column_names)
        columns = compute_explanation_columns(self.model, frame)
        for name, values in columns.items():
            if name.startswith(CONTRIBUTION_PREFIX):
                input_name = name.removeprefix(CONTRIBUTION_PREFIX)
                self.absolute_contribution_sums[input_name] += np.abs(values).sum()
        if hasattr(self.model, "ensemble_"):  # a compact model stores no training rows
            positions = self.model.influential_rows(frame, INFLUENTIAL_ROW_COUNT).positions
            for rank, row_indices in enumerate(positions.T, 1):
                columns[f"training_row_{rank}"] = row_indices + 1
        return append_output_columns(passthrough, columns)
