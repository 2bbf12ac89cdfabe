"""Check that a loaded model is consistent, and still predicts what it did when it was saved."""

import torch
from torch import Tensor

from tabgrow.backbones.protocol import PreparableBackbone
from tabgrow.ensemble.ensemble import Ensemble
from tabgrow.predictors.protocol import PredictOptions, walk_predictors
from tabgrow.training.model import Model

REFERENCE_ROW_COUNT = 2
TOLERANCE = 1e-4  # far above the rounding differences between machines
SAMPLING_STRIDE = 7919  # a prime, so that each feature's value comes from another training row


def validate_model(model: Model) -> None:
    """Raise an error for an inconsistency that prediction would notice late, or not at all."""
    for schema in model.schemas:
        if not len(schema.source_indices) == len(schema.origins) == len(schema.scales):
            raise ValueError(f"a schema of {len(schema.source_indices)} features has other scales")
    if model.ensemble is not None:
        rows = model.ensemble.rows
        actual = (rows.x.shape[1], rows.n_classes)
        expected = (len(model.schema.source_indices), model.target.n_classes)
        if actual != expected:
            raise ValueError(f"its (features, classes) are {actual}, not {expected}")
    for predictor in walk_predictors(model.predictor):
        predictor.validate_state()


def make_reference_predictions(model: Model) -> dict[str, Tensor] | None:
    """Return synthetic rows and their predictions, or None if those would slow every `load`."""
    x = torch.zeros(REFERENCE_ROW_COUNT, len(model.feature_columns), device=model.device)
    x[1:] = 1
    if (ensemble := model.ensemble) is not None:
        row_count, feature_count = ensemble.rows.x.shape
        counter = torch.arange(REFERENCE_ROW_COUNT * feature_count, device=x.device)
        row_indices = counter.view(REFERENCE_ROW_COUNT, -1) * SAMPLING_STRIDE % row_count
        x[:, :feature_count] = ensemble.rows.x.gather(0, row_indices)
        if not _is_prediction_fast(ensemble, x[:, :feature_count]):
            return None
    return {"x": x, "outputs": _predict_flattened(model, x)}


def matches_reference_predictions(model: Model, reference: dict[str, Tensor]) -> bool:
    actual = _predict_flattened(model, reference["x"])
    return torch.allclose(actual, reference["outputs"], rtol=TOLERANCE, atol=TOLERANCE)


def _predict_flattened(model: Model, x: Tensor) -> Tensor:
    """Uniform probabilities replace those of an external estimator."""
    uniform_proba = x.new_ones(len(x), model.target.n_classes).double().softmax(1)
    return model.task.flatten_prediction(model.predict(x, PredictOptions(base_proba=uniform_proba)))


def _is_prediction_fast(ensemble: Ensemble, x: Tensor) -> bool:
    if not isinstance(ensemble.backbone, PreparableBackbone):  # it may process all rows again
        return False
    if ensemble.encoders is not None and ensemble.encoders.recipe.contexts == "nearest":
        return False
    batch = ensemble.make_query_batch(x)
    return all(job.is_ready for member in ensemble.members for job in member.make_jobs(batch))
