"""Residualize the new columns: expand them, and subtract what the base columns predict of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from tabgrow.adaptation.rows import AdaptationRows
from tabgrow.backbones.distances import compute_squared_distances
from tabgrow.features.basis import Basis

MAX_BASIS_FEATURES = 400  # for the base columns, and as many for the new ones
MAX_REFERENCE_ROWS = 3000
NEIGHBOUR_COUNT = 15
DISTANCE_BLOCK_ROWS = 512
NEIGHBOUR_KIND = 4  # of the features from `NeighbourFeatures`; it follows the kinds of a `Basis`


class NeighbourFeatures(NamedTuple):
    """The mean base probabilities of the reference rows that are nearest in the new columns.

    They capture clusters, which the features of a single column cannot.
    """

    feature_weights: Tensor  # (feature,) in the distance
    points: Tensor  # (reference row, feature), already weighted
    proba: Tensor  # (reference row, class)

    def __call__(self, features: Tensor, exclude_self: bool = False) -> Tensor:
        """Return the standardized means (row, class).

        With `exclude_self`, `features` starts with the reference rows, and a row is not its own
        neighbour.
        """
        points = self.points.to(features.dtype)
        proba = self.proba.to(features.dtype)
        neighbour_count = min(NEIGHBOUR_COUNT, len(points) - 1)
        means = []
        blocks = (features * self.feature_weights).split(DISTANCE_BLOCK_ROWS)
        for block_index, block in enumerate(blocks):
            distances = compute_squared_distances(block, points)
            if exclude_self:
                distances.diagonal(DISTANCE_BLOCK_ROWS * block_index).fill_(torch.inf)
            radius = distances.topk(neighbour_count, largest=False).values[:, -1:]
            is_neighbour = (distances <= radius + 1e-3).to(features.dtype)  # includes all ties
            means.append(is_neighbour @ proba / is_neighbour.sum(1, keepdim=True))
        z_scores = (torch.cat(means) - proba.mean(0)) / (proba.std(0) + 1e-3)
        return (z_scores * 2).asinh()


class Residualizer(NamedTuple):
    """A ridge regression of the expanded new features on the base features and probabilities."""

    base_basis: Basis
    new_basis: Basis
    neighbours: NeighbourFeatures
    coefficients: Tensor  # (base feature + class + 1, expanded feature)

    def __call__(self, rows: AdaptationRows) -> Tensor:
        """Return the residuals (row, expanded feature), which are 0 where a value is missing."""
        values, is_observed = _expand_features(self.new_basis, self.neighbours, rows.new_features)
        design = _build_design_matrix(self.base_basis, self.neighbours, rows)
        return (values - design @ self.coefficients.to(values.dtype)) * is_observed


class ResidualSample(NamedTuple):
    """The expanded features of the rows that a `Residualizer` was fitted to."""

    values: Tensor  # (row, feature)
    residuals: Tensor  # (row, feature) leave-one-out
    is_observed: Tensor  # (row, feature)
    proba_coefficients: Tensor  # (feature, class) on the base probabilities, given the base columns
    kinds: Tensor  # (feature,)
    # (feature,) the index in `new_features`; for the neighbour features, one past the last
    source_indices: Tensor


def fit_residualizer(
    rows: AdaptationRows, categorical: Tensor
) -> tuple[Residualizer, ResidualSample]:
    """`rows` must be in random order. `categorical` covers the base features, then the new ones."""
    base_width = rows.base_features.shape[1]
    n_classes = rows.base_proba.shape[1]
    centered_proba = rows.base_proba - rows.base_proba.mean(0)
    centered_proba = centered_proba / (centered_proba.norm() + 1e-9)
    new_basis = _fit_basis(rows.new_features, categorical[base_width:], centered_proba)
    basis_values = new_basis(rows.new_features)
    base_basis = _fit_basis(rows.base_features, categorical[:base_width], basis_values)
    neighbours = _fit_neighbour_features(basis_values, centered_proba, rows.base_proba)

    values, is_observed = _expand_features(
        new_basis, neighbours, rows.new_features, exclude_self=True
    )
    design = _build_design_matrix(base_basis, neighbours, rows).double()
    penalty = 10 + 0.3 * len(base_basis.scale)
    coefficients, fitted = _solve_leave_one_out_ridge(design, values, penalty)
    fitted = fitted * is_observed
    # Rescaling by the slope of the values on their leave-one-out fit removes a fit that is only
    # noise, and compensates for the zeros that replace missing values.
    shrinkage = ((fitted * values).sum(0) / (fitted.square().sum(0) + 1e-6)).clamp(min=0)
    coefficients = (coefficients * shrinkage).float().contiguous()

    basis_kinds = new_basis.features.kind
    neighbour_kinds = basis_kinds.new_full((n_classes,), NEIGHBOUR_KIND)
    neighbour_sources = basis_kinds.new_full((n_classes,), rows.new_features.shape[1])
    sample = ResidualSample(
        values=values,
        residuals=values - shrinkage * fitted,
        is_observed=is_observed,
        proba_coefficients=coefficients[-1 - n_classes : -1].T,
        kinds=torch.cat([basis_kinds, neighbour_kinds]),
        source_indices=torch.cat([new_basis.features.column, neighbour_sources]),
    )
    return Residualizer(base_basis, new_basis, neighbours, coefficients), sample


def _fit_basis(x: Tensor, categorical: Tensor, targets: Tensor) -> Basis:
    """Return the features of `x` that covary most with `targets` (row, target)."""
    basis = Basis.from_features(x, categorical)
    scores = (basis(x).T @ targets).square().sum(1)
    return basis.select_top_features(scores, MAX_BASIS_FEATURES)


def _fit_neighbour_features(
    features: Tensor, centered_proba: Tensor, proba: Tensor
) -> NeighbourFeatures:
    # A feature's weight approaches 1 as its correlation with the probabilities becomes significant.
    chi_squared = (features.T @ centered_proba).square().sum(1)
    feature_weights = (chi_squared / (chi_squared + 3)).contiguous()
    points = features[:MAX_REFERENCE_ROWS] * feature_weights
    return NeighbourFeatures(feature_weights, points, proba[:MAX_REFERENCE_ROWS].clone())


def _solve_leave_one_out_ridge(design: Tensor, y: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Return ridge coefficients, and the leave-one-out fitted values from the rows' leverages."""
    ridge = penalty * torch.eye(design.shape[1], device=design.device)
    pseudoinverse = torch.linalg.solve(design.T @ design + ridge, design.T)
    coefficients = pseudoinverse @ y.double()
    leverages = (pseudoinverse.T * design).sum(1, keepdim=True)
    fitted = (design @ coefficients - leverages * y) / (1 - leverages)
    return coefficients, fitted.float()


def _expand_features(
    basis: Basis, neighbours: NeighbourFeatures, x: Tensor, exclude_self: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the basis features followed by the neighbour features, and a mask of observed ones."""
    basis_values = basis(x)
    neighbour_values = neighbours(basis_values, exclude_self)
    masks = [basis.get_observed_mask(x), torch.ones_like(neighbour_values, dtype=torch.bool)]
    return torch.cat([basis_values, neighbour_values], 1), torch.cat(masks, 1)


def _build_design_matrix(
    base_basis: Basis, neighbours: NeighbourFeatures, rows: AdaptationRows
) -> Tensor:
    """Return the base features, the standardized base probabilities and an intercept.

    The last two are scaled up, which exempts them from most of the ridge penalty.
    """
    proba_scale = neighbours.proba.std(0).mean() + 1e-3
    scaled_proba = 3 * (rows.base_proba - neighbours.proba.mean(0)) / proba_scale
    intercept = torch.full_like(scaled_proba[:, :1], 10)
    return torch.cat([base_basis(rows.base_features), scaled_proba, intercept], 1)
