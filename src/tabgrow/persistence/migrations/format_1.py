"""Convert the tree of a format 1 file, from tabgrow 0.1.0, to format 2."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from tabgrow.backbones.protocol import Support
from tabgrow.backbones.quantiles import fit_conformal_scores
from tabgrow.data.schema import Schema
from tabgrow.data.targets import RegressionTarget, compute_robust_range, target_from_json
from tabgrow.ensemble.recipe import resolve_recipe
from tabgrow.persistence.migrations.columns import migrate_schema
from tabgrow.predictors.calibration import is_skewed
from tabgrow.tasks.regression import RegressionTask
from tabgrow.utils.codec import Tree
from tabgrow.utils.tensor_file import compute_tensor_checksum


def convert_to_format_2(old: Tree) -> Tree:
    networks: Tree = {}
    mode = old.get("mode", "auto")
    backbone_key = _add_network(old["builtin"], networks) if old["builtin"] else old["fingerprint"]
    target, base_model = old["target"], None
    if stored := old.get("ensemble"):
        recipe = asdict(resolve_recipe(mode)) if isinstance(mode, str) else mode
        ensemble = _convert_ensemble(stored, backbone_key, recipe)
        corrections = dict.fromkeys(["calibration", "entities", "newcomers", "forecast"])
        base_model = corrections | {"ensemble": ensemble}
        if "classes" not in target:
            target = _add_label_range(target, stored["table"]["y"])
            base_model |= _convert_regression(ensemble, stored, target)
    model = {
        "target": target,
        "schema": _convert_schema(old["schema"]),
        "backbone": backbone_key,
        "first": base_model,
        "stages": [_convert_stage(stage, networks) | {"sample": None} for stage in old["stages"]],
        "ledger": None,
        "history": None,
        "dropped": [],
        "change": None,
    }
    parameters = {
        name: old.get(name) for name in ("backbone", "roles", "time_limit", "random_state")
    }
    estimator = old.get("estimator") and {
        "kind": old["estimator"],
        "takes_arrays": old["takes_arrays"],
        "sample": None,
    }
    return {
        "format": 1,
        "library": "0.1.0",
        "networks": networks,
        "parameters": parameters | {"mode": mode if isinstance(mode, str) else None},
        "named": old["named"],
        "estimator": estimator,
        "model": model,
        "checks": None,
    }


def _decode_target(stored: Tree) -> RegressionTarget:
    target = target_from_json(stored)
    assert isinstance(target, RegressionTarget)
    return target


def _add_label_range(old: Tree, encoded_y: Tensor) -> Tree:
    target = _decode_target(old | {"smallest": 0, "largest": 0})
    labels = target.decode(encoded_y.cpu().double().numpy())
    min_label, max_label = compute_robust_range(labels, target.median)
    return old | {"smallest": min_label, "largest": max_label}


def _convert_regression(ensemble: Tree, old_ensemble: Tree, target: Tree) -> Tree:
    """Format 1 underestimated the mean of a skewed target, so that ensemble is marked as stale."""
    if is_skewed(Support(**ensemble["rows"]), RegressionTask(_decode_target(target))):
        ensemble = ensemble | {"members": []}
    label_scores = old_ensemble["held_out_scores"]
    scores = None if label_scores is None else fit_conformal_scores(*label_scores)
    calibration = {"scores": scores, "log_linear": None, "stack": None}
    return {"ensemble": ensemble, "calibration": calibration}


def _convert_schema(old: Tree) -> Tree:
    """Features were in the columns' order, and only its scale shows a column of 0 and 1."""
    old = old | {"order": list(range(len(old["columns"])))}
    schema, columns = Schema.from_json(migrate_schema(old)), list(old["columns"])
    for index, *scale in zip(schema.source_indices, schema.origins, schema.scales, strict=True):
        columns[index] = columns[index] | {"binary": scale == [0, 1]}
    return old | {"columns": columns}


def _add_network(old: Tree, networks: Tree) -> str:
    key = compute_tensor_checksum("builtin", old["state"])
    networks[key] = {"version": 1, "architecture": old["architecture"], "weights": old["state"]}
    return key


def _convert_ensemble(old: Tree, backbone: str, recipe: Tree) -> Tree:
    table = old["table"]
    encoded_width = sum(encoding["values"].shape[2] for encoding in old["statistics"])
    width = table["x"].shape[1] - encoded_width
    rows = table | {name: table[name][..., :width].contiguous() for name in ("x", "categorical")}
    members, encoders = [], None
    # Target encodings depended on a hash of the query. An ensemble without members is rebuilt.
    if not old["statistics"]:
        members = [member | {"neighbourhoods": member["cells"]} for member in old["members"]]
        encoders = old["paths"] and _convert_encoders(old["paths"], table)
    embedding = None
    if old["atlas"]:
        embedding = {"neighbourhood": old["atlas"]["pilot"], "directions": old["atlas"]["basis"]}
    counts = old["tallies"]
    return {
        "rows": rows,
        "positions": old["origins"],
        "backbone": backbone,
        "recipe": recipe,
        "derived": {"statistics": [], "combinations": None},
        "members": members,
        "pilot": embedding,
        "paths": encoders,
        "copies": counts and counts | {"concentration": counts["trust"]},
        "cells": [],
    }


def _convert_encoders(old: Tree, table: Tree) -> Tree:
    prefixes = {"encoders": "columns", "orders": "columns.orders", "tuned": "tuned"}
    prefixes |= {"code": "labels.code", "head": "labels.head"}
    weights = {}
    for name, tensor in old["state"].items():
        module, dot, rest = name.partition(".")
        if not rest.startswith("inputs."):
            weights[prefixes[module] + dot + rest] = tensor
    if old["recipe"]["kind"] == "raw":
        order = torch.arange(table["x"].shape[1], device=table["x"].device)
        weights["columns.orders"] = order.repeat(old["recipe"]["paths"], 1)
    return old | {"weights": weights}


def _convert_stage(old: Tree, networks: Tree) -> Tree:
    method = old["predictor"]
    if method and "slots" in method:
        method = _convert_tabii(method)
    elif method:
        method = _convert_discriminant(method, networks)
    bins = None
    if (edges := old["edges"]) is not None:  # the mean is that of the quantiles
        stack = {"weights": edges.new_tensor([1, 1, 0]), "offset": 0.0}
        means = edges.new_zeros(len(edges) + 1)
        bins = {"edges": edges, "means": means, "stack": stack, "scores": None}
    return {
        "schema": _convert_schema(old["schema"]),
        "growth": old["growth"] | {"again": False},
        "predictor": method,
        "ranges": bins,
    }


def _convert_discriminant(old: Tree, networks: Tree) -> Tree:
    base_basis, new_basis, neighbors, slopes = old["residuals"]
    residualizer = {
        "old": _convert_basis(*base_basis),
        "new": _convert_basis(*new_basis),
        "neighbours": _name_values("emphasis points proba", neighbors),
        "slopes": slopes,
    }
    ensemble = None
    if old["learner"]:
        stored, network = old["learner"]
        recipe = asdict(resolve_recipe("auto"))
        ensemble = _convert_ensemble(stored, _add_network(network, networks), recipe)
    field_names = "weights covariance gate_input gate_bias gate_output"
    return {
        "residuals": residualizer,
        "discriminants": [_name_values(field_names, values) for values in old["discriminants"]],
        "learner": ensemble,
        "weights": old["weights"],
    }


def _convert_basis(features: list[Tensor], scale: Tensor) -> Tree:
    field_names = "kind column axis start width mean terms"
    return {"features": _name_values(field_names, features), "scale": scale}


def _convert_tabii(old: Tree) -> Tree:
    network, adapter = (
        {name.removeprefix(part): t for name, t in old["state"].items() if name.startswith(part)}
        for part in ("network.", "low_rank.")
    )
    slots = _name_values("categorical mean spread levels", old["slots"])
    network["present"] = torch.zeros_like(network["column"])
    return old | {
        "recipe": old["recipe"] | {"trust": None, "soft_labels": False},
        "prompt": old["prompt"][None],
        "slots": slots,
        "network": network,
        "adapter": adapter,
    }


def _name_values(names: str, values: list[Any]) -> Tree:
    return dict(zip(names.split(), values, strict=True))
