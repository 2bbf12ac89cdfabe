"""Refit the parts of a loaded model that cannot run as they were saved, from their stored rows.

An ensemble without members is stale.
"""

from dataclasses import replace
from typing import Any

from tabgrow.backbones.gaussian_process import network
from tabgrow.ensemble.ensemble import Ensemble
from tabgrow.ensemble.fitting import EnsembleFit, fit_ensemble
from tabgrow.ensemble.options import FitOptions
from tabgrow.ensemble.recipe import resolve_recipe
from tabgrow.persistence.registry import ENSEMBLE_TAG, TABII_TAG
from tabgrow.predictors.protocol import Predictor, map_predictors
from tabgrow.training.base_predictor import compose_base_predictor
from tabgrow.training.model import Model
from tabgrow.utils.codec import TYPE_KEY, Tree
from tabgrow.utils.deadline import Deadline


def discard_contexts(stored_model: Tree, networks: Tree) -> Tree:
    """Return the model's tree without what depends on the built-in backbone's code and weights."""
    main_network = networks.get(stored_model["backbone"])

    def discard_in_node(node: Any) -> Any:
        if isinstance(node, list):
            return [discard_in_node(item) for item in node]
        if not isinstance(node, dict) or TYPE_KEY not in node:
            return node
        if node[TYPE_KEY] == ENSEMBLE_TAG and node["backbone"] in networks:
            return node | {"members": [], "weights": [], "embedding": None, "encoders": None}
        if node[TYPE_KEY] == TABII_TAG and main_network:
            adapter = node["adapter"] if main_network["version"] == network.VERSION else None
            return node | {"context": None, "adapter": adapter}
        return {key: discard_in_node(value) for key, value in node.items()}

    return stored_model | {"predictor": discard_in_node(stored_model["predictor"])}


def has_stale_ensemble(model: Model) -> bool:
    return any(not ensemble.members for ensemble in model.ensembles)


def rebuild_model(model: Model, mode: str | None, seed: int, deadline: Deadline) -> Model:
    """Refit each stale ensemble. The columns, labels, weights and the rest of each stage stay."""
    if model.ensemble is not None and not model.ensemble.members:
        # The corrections depend on the main ensemble, so the whole base predictor is refitted.
        options = FitOptions(resolve_recipe(mode or model.ensemble.recipe), seed, deadline=deadline)
        time_feature = model.schema.find_role_feature("time")
        fit = _refit_ensemble(model.ensemble, options._replace(time_feature=time_feature))
        predictor, groups = compose_base_predictor(fit, model.schema, options)
        for stage in model.stages:
            predictor = replace(stage, base=predictor)
        model = replace(model, predictor=predictor, groups=groups)

    def refit_if_stale(node: Predictor[Any]) -> Predictor[Any]:
        if isinstance(node, Ensemble) and not node.members:
            options = FitOptions(resolve_recipe("auto"), seed, deadline=deadline)
            return _refit_ensemble(node, options).ensemble
        return node

    return replace(model, predictor=map_predictors(model.predictor, refit_if_stale))


def _refit_ensemble(stale: Ensemble, options: FitOptions) -> EnsembleFit:
    """The stored rows are unique, so the duplicate counts are kept instead of refitted."""
    ensemble, validation = fit_ensemble(stale.rows, stale.task, stale.backbone, options)
    ensemble = replace(
        ensemble,
        source_indices=stale.source_indices[ensemble.source_indices],
        duplicate_counts=stale.duplicate_counts,
    )
    return EnsembleFit(ensemble, validation)
