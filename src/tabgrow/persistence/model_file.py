"""Save a fitted model, and load one of any released format."""

from typing import Any, NamedTuple

import torch

from tabgrow import __version__
from tabgrow.backbones.gaussian_process import network
from tabgrow.backbones.gaussian_process.weights import deserialize_network, serialize_network
from tabgrow.backbones.loading import load_backbone
from tabgrow.backbones.protocol import Backbone
from tabgrow.persistence.codecs import FORMAT
from tabgrow.persistence.layout import decode_model, encode_model
from tabgrow.persistence.migrations.upgrade import migrate_model, migrate_tree
from tabgrow.persistence.rebuilding import discard_contexts, has_stale_ensemble, rebuild_model
from tabgrow.persistence.validation import (
    make_reference_predictions,
    matches_reference_predictions,
    validate_model,
)
from tabgrow.training.model import Model
from tabgrow.utils.array_file import (
    ArrayFile,
    PathOrFile,
    check_format_version,
    translate_corruption_errors,
)
from tabgrow.utils.codec import Tree
from tabgrow.utils.deadline import Deadline
from tabgrow.utils.diagnostics import emit_warning
from tabgrow.utils.seeding import draw_seed
from tabgrow.utils.tensor_file import decode_tensor_tree, write_tree


class SavedModel(NamedTuple):
    model: Model
    has_feature_names: bool
    # mode (None for a recipe), backbone, roles, time_limit, random_state and class_weight
    parameters: dict[str, Any]
    estimator: dict[str, Any] | None  # of an external estimator: kind, takes_arrays and sample


def write_model(file: PathOrFile, saved: SavedModel, permissions: int | None) -> None:
    model = saved.model
    used_backbones = [model.backbone, *(ensemble.backbone for ensemble in model.ensembles)]
    unique_backbones = {id(backbone): backbone for backbone in used_backbones}.values()
    backbones = {backbone.fingerprint: backbone for backbone in reversed(unique_backbones)}
    # The built-in weights are small, and with them a model outlives those that tabgrow ships.
    networks = {key: serialize_network(backbone) for key, backbone in backbones.items()}
    tree = {
        "format": FORMAT,
        "library": __version__,
        "networks": {key: stored for key, stored in networks.items() if stored},
        "model": encode_model(model, backbones),
        "named": saved.has_feature_names,
        "parameters": saved.parameters,
        "estimator": saved.estimator,
        "checks": make_reference_predictions(model),
    }
    write_tree(file, "model", tree, permissions)


def read_model(
    file: ArrayFile, device: torch.device, backbone: str | Backbone | None
) -> SavedModel:
    tree = read_current_tree(file, device)
    backbones = _load_backbones(tree, file.name, device, backbone)
    with translate_corruption_errors(file.name):
        networks, parameters = tree["networks"], tree["parameters"]
        is_outdated = any(stored["version"] != network.VERSION for stored in networks.values())
        if not is_outdated:
            model = decode_model(tree["model"], backbones)
            validate_model(model)
            is_outdated = bool(tree["checks"]) and not matches_reference_predictions(
                model, tree["checks"]
            )
        if is_outdated:
            model = decode_model(discard_contexts(tree["model"], networks), backbones)
            validate_model(model)
        if is_outdated or has_stale_ensemble(model):
            emit_warning(
                f"{file.name}, from tabgrow {tree['library']}, was rebuilt from its training rows. "
                "To avoid rebuilding it at every load, save it again: load(path).save(path)."
            )
            seed = draw_seed(parameters["random_state"] or 0)
            model = rebuild_model(
                model, parameters["mode"], seed, Deadline(parameters["time_limit"])
            )
        return SavedModel(migrate_model(model, tree), tree["named"], parameters, tree["estimator"])


def read_current_tree(file: ArrayFile, device: torch.device | str = "cpu") -> Tree:
    """Return the file's tree in the current layout. Its "format" stays that of the file."""
    tree = decode_tensor_tree(file, device)
    check_format_version(file.name, tree, FORMAT)
    with translate_corruption_errors(file.name):
        return migrate_tree(tree)


def _load_backbones(
    tree: Tree, file_name: str, device: torch.device, requested: str | Backbone | None
) -> dict[str, Backbone]:
    """Return the backbones by key. The bundled weights replace those of an older version."""
    with translate_corruption_errors(file_name):
        key = tree["model"]["backbone"]
        choice = requested or tree["parameters"]["backbone"]
        is_regression = "classes" not in tree["model"]["target"]
        backbones: dict[str, Backbone] = {}
        for network_key, stored in tree["networks"].items():
            is_current = stored["version"] == network.VERSION
            backbones[network_key] = (
                deserialize_network(stored) if is_current else load_backbone(device=device)
            )
    if requested is not None or key not in backbones:
        loaded = load_backbone(choice, device, is_regression) if choice else None
        if loaded is None or loaded.fingerprint != key:
            raise ValueError(
                f"{file_name} needs the backbone with fingerprint {key!r}. "
                "Pass it as load(path, backbone=...), or with --backbone."
            )
        backbones[key] = loaded
    return backbones
