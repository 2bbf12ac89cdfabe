"""`forget`: delete rows, and refit on the others, so that nothing derived from them remains."""

from dataclasses import replace

from tabgrow.data.change import Change
from tabgrow.data.deletion import select_rows
from tabgrow.data.editing import read_batch
from tabgrow.training.batch import Batch
from tabgrow.training.config import FitConfig
from tabgrow.training.fit import fit_model
from tabgrow.training.model import Model
from tabgrow.utils.diagnostics import emit_warning


def forget_rows(model: Model, batch: Batch, config: FitConfig) -> Model:
    data = replace(model.data, target=model.target)
    known = {name: index for name, index in batch.column_indices.items() if name in data.columns}
    if data.id_column in known:  # the other columns may have changed since, or be unreadable
        key = {data.id_column, data.find_role_column("time")}
        has_ids = data.has_value([data.id_column]).all()
        known = {name: index for name, index in known.items() if name in key or not has_ids}
    y = model.target.to_numeric(batch.labels)
    aligned, request = read_batch(data, batch.frame, known, y, frozen=known)
    # A row that was stored before a column was added need not have it.
    used = model.schema.used_names
    required = [name for name in used if data.has_value([name])[data.row_stage == 0].any()] or used
    is_selected, is_found = select_rows(aligned, request, required)
    if not is_found.all():
        emit_warning(
            f"The model does not hold {(~is_found).sum():,} of these {len(request):,} rows, first "
            f"at index {is_found.argmin()}. Their values must be as they were given."
        )
    change = Change(int(data.is_labelled[~is_selected].sum()), forgotten=int(is_selected.sum()))
    if change.forgotten:
        data = replace(data.take(~is_selected), kernel_row_count=0)
        model = fit_model(data, config, previous=model)
    return replace(model, change=change)
