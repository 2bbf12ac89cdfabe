"""Fit the default adaptation method: test the evidence, select columns, and fit the components."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import one_hot

from tabgrow.adaptation.discriminant.feature_selection import (
    FoldEnsemble,
    find_correlated_columns,
    find_dependent_columns,
    find_predictive_columns,
)
from tabgrow.adaptation.discriminant.model import ENSEMBLE, DiscriminantModel
from tabgrow.adaptation.discriminant.moments import compute_moments
from tabgrow.adaptation.discriminant.network import Discriminant, load_discriminant_network
from tabgrow.adaptation.discriminant.residuals import fit_residualizer
from tabgrow.adaptation.discriminant.validation import (
    MIN_VALIDATION_LABELS,
    Gain,
    fit_component_stack,
)
from tabgrow.adaptation.rows import FOLD_COUNT, UNLABELLED, AdaptationRows, ValidationGroups
from tabgrow.backbones.loading import load_backbone
from tabgrow.backbones.protocol import Support
from tabgrow.ensemble.ensemble import Ensemble
from tabgrow.ensemble.fitting import fit_ensemble
from tabgrow.ensemble.options import FitOptions
from tabgrow.ensemble.recipe import RECIPES, Recipe
from tabgrow.ensemble.splitting import assign_folds
from tabgrow.tasks.classification import ClassificationTask
from tabgrow.utils.progress import ProgressCallback

MIN_ROWS = 20
MAX_MOMENT_ROWS = 20_000  # the residuals and moments are estimated from the first rows
MAX_DEPENDENCY_DEPTH = 3  # of a chain of columns that each depend on the previous one
SUFFICIENT_VALIDATION_ROWS = 1000  # no further fold is fitted once this many rows are predicted
MAX_FOLD_VALIDATION_ROWS = 5000
FOLD_RECIPE = Recipe(routings=1)
# The weights when there are too few labels to validate: the supervised discriminant alone.
UNVALIDATED_WEIGHTS = (0.0, 0.0, 1.0, 0.0)


class DiscriminantFitResult(NamedTuple):
    predictor: DiscriminantModel | None  # None: the evidence is too weak to change the base model
    is_selected: Tensor  # (new feature,) whether `predictor` takes it
    validation_indices: Tensor  # the labelled rows that were predicted out of fold
    validation_log_proba: Tensor  # (validation row, class)
    gain: Gain | None = None


class _CrossValidation(NamedTuple):
    indices: Tensor  # of the rows that were predicted
    log_proba: Tensor  # (component + 1, row, class), as `fit_component_stack` takes it
    folds: list[FoldEnsemble]


def fit_discriminant_model(
    rows: AdaptationRows,
    categorical: Tensor,
    source_indices: Tensor,
    y: Tensor,
    groups: ValidationGroups,
    generator: Generator,
    report_progress: ProgressCallback,
) -> DiscriminantFitResult:
    """Fit the method to `rows`, which must be in random order, and their classes `y`.

    `categorical` covers the base features and then the new ones. `source_indices` has the column of
    each new feature. The gain is measured with all columns, so selection cannot bias it upward.
    """
    labelled_indices = (y != UNLABELLED).nonzero()[:, 0]
    is_selected = torch.zeros_like(source_indices, dtype=torch.bool)
    result = DiscriminantFitResult(
        None, is_selected, labelled_indices[:0], rows.base_proba[:0].double()
    )
    if len(y) < MIN_ROWS:
        return result
    seed = int(torch.randint(2**31, (), generator=generator))
    fitter = _ComponentFitter(rows, categorical, y, seed)
    selector = _ColumnSelector(fitter, source_indices)
    selector.add_correlated(rows.base_proba, groups.independent_indices)
    has_unsupervised_evidence = bool(selector.is_selected.any())

    weights = list(UNVALIDATED_WEIGHTS) if has_unsupervised_evidence else None
    folds: list[FoldEnsemble] = []
    if _can_cross_validate(labelled_indices, groups):
        indices, log_proba, folds = _cross_validate(
            fitter, labelled_indices, groups, report_progress
        )
        weights, gain, stacked_log_proba = fit_component_stack(
            log_proba,
            y[indices],
            groups.group_ids[indices],
            len(labelled_indices),
            has_unsupervised_evidence,
        )
        result = DiscriminantFitResult(None, is_selected, indices, stacked_log_proba, gain)
        label_residuals = one_hot(y.clamp(min=0), rows.base_proba.shape[1]) - rows.base_proba
        selector.add_correlated(label_residuals, labelled_indices)
    if weights is None:
        return result

    for _ in range(MAX_DEPENDENCY_DEPTH):
        selector.add_dependent(groups.independent_indices)
    if weights[ENSEMBLE]:
        selector.add_predictive(folds)
    is_selected = selector.is_selected
    if not is_selected.any():  # the columns are jointly informative, though none is individually
        is_selected = torch.ones_like(is_selected)
    fitter = fitter.select_features(is_selected)
    model = fitter.fit_model(labelled_indices, weights, report_progress)
    return result._replace(predictor=model, is_selected=is_selected)


class _ComponentFitter:
    """Fits discriminants and ensembles to any subset of the labelled rows."""

    def __init__(self, rows: AdaptationRows, categorical: Tensor, y: Tensor, seed: int) -> None:
        self.rows = rows
        self.categorical = categorical
        self.y = y
        self.seed = seed
        moment_rows = rows.take(slice(MAX_MOMENT_ROWS))
        self.residualizer, self.sample = fit_residualizer(moment_rows, categorical)
        self.moments = compute_moments(self.sample, moment_rows)
        self.network = load_discriminant_network(y.device)

    def select_features(self, is_selected: Tensor) -> _ComponentFitter:
        """Return a fitter for the new features in the mask `is_selected`."""
        if is_selected.all():
            return self
        rows = self.rows._replace(new_features=self.rows.new_features[:, is_selected])
        is_used = torch.cat([is_selected.new_ones(rows.base_features.shape[1]), is_selected])
        return _ComponentFitter(rows, self.categorical[is_used], self.y, self.seed)

    def fit_discriminant(self, labelled_indices: Tensor) -> Discriminant:
        """With empty `labelled_indices`, the discriminant is unsupervised."""
        labelled_indices = labelled_indices[labelled_indices < MAX_MOMENT_ROWS]
        return self.network(self.moments, labelled_indices, self.y[labelled_indices])

    def fit_ensemble(self, labelled_indices: Tensor, options: FitOptions) -> Ensemble:
        x = self.rows.take(labelled_indices).all_features
        weight = self.rows.base_proba.new_ones(len(x))
        n_classes = self.rows.base_proba.shape[1]
        support = Support(x, self.y[labelled_indices], weight, self.categorical, n_classes)
        backbone = load_backbone(device=x.device)
        return fit_ensemble(support, ClassificationTask(), backbone, options).ensemble

    def fit_model(
        self, labelled_indices: Tensor, weights: list[float], report_progress: ProgressCallback
    ) -> DiscriminantModel:
        """Return the final model, which has an ensemble only if `weights` uses one."""
        ensemble = None
        if weights[ENSEMBLE]:
            options = FitOptions(RECIPES["auto"], self.seed, report_progress)
            ensemble = self.fit_ensemble(labelled_indices, options)
        unsupervised = self.fit_discriminant(labelled_indices[:0])
        supervised = self.fit_discriminant(labelled_indices)
        return DiscriminantModel(self.residualizer, [unsupervised, supervised], ensemble, weights)


class _ColumnSelector:
    """Accumulates the new columns that pass any test, in `is_selected` (new feature,).

    The tests run on the basis expansion of the new features. A column is selected as a whole.
    """

    def __init__(self, fitter: _ComponentFitter, source_indices: Tensor) -> None:
        self.base_features = fitter.rows.base_features
        self.base_basis = fitter.residualizer.base_basis
        self.source_indices = source_indices
        self.is_selected = torch.zeros_like(source_indices, dtype=torch.bool)
        is_basis_term = fitter.sample.source_indices < len(source_indices)  # not a neighbour mean
        self.terms = fitter.sample.values[:, is_basis_term]
        self.term_features = fitter.sample.source_indices[is_basis_term]

    def add_correlated(self, signal: Tensor, row_indices: Tensor) -> None:
        """Select the columns that are correlated with `signal` (row, class) in these rows."""
        row_indices = row_indices[row_indices < MAX_MOMENT_ROWS]
        feature_indices = find_correlated_columns(
            self.terms[row_indices], self.term_features, signal[row_indices]
        )
        self._add_columns(self.source_indices[feature_indices])

    def add_dependent(self, row_indices: Tensor) -> None:
        """Select the columns that depend on a base column or a selected one in these rows."""
        row_indices = row_indices[row_indices < MAX_MOMENT_ROWS]
        feature_indices = find_dependent_columns(
            self.terms[row_indices],
            self.term_features,
            self.base_basis(self.base_features[row_indices]),
            self.is_selected[self.term_features],
        )
        self._add_columns(self.source_indices[feature_indices])

    def add_predictive(self, folds: list[FoldEnsemble]) -> None:
        """Select the columns that lower the validation loss of the ensembles in `folds`."""
        if self.is_selected.all():
            return
        base_sources = self.source_indices.new_full(self.base_features.shape[1:], -1)
        candidate_sources = self.source_indices.where(~self.is_selected, -1)
        sources = torch.cat([base_sources, candidate_sources])
        self._add_columns(find_predictive_columns(folds, sources))

    def _add_columns(self, column_indices: Tensor) -> None:
        self.is_selected |= torch.isin(self.source_indices, column_indices)


def _can_cross_validate(labelled_indices: Tensor, groups: ValidationGroups) -> bool:
    group_count = len(groups.group_ids[labelled_indices].unique())
    return len(labelled_indices) >= MIN_VALIDATION_LABELS and group_count >= FOLD_COUNT


def _cross_validate(
    fitter: _ComponentFitter,
    labelled_indices: Tensor,
    groups: ValidationGroups,
    report_progress: ProgressCallback,
) -> _CrossValidation:
    """Predict labelled rows out of fold with every component, and with the class priors."""
    fold_ids = groups.fold_ids[labelled_indices]
    if len(fold_ids.unique()) < FOLD_COUNT:  # the labels are concentrated in a few folds
        fold_ids = assign_folds(groups.group_ids[labelled_indices], FOLD_COUNT)
    unsupervised = fitter.fit_discriminant(labelled_indices[:0])
    fold_indices, fold_log_proba, folds = [], [], []
    for fold in range(FOLD_COUNT):
        train_indices = labelled_indices[fold_ids != fold]
        validation_indices = labelled_indices[fold_ids == fold][:MAX_FOLD_VALIDATION_ROWS]
        ensemble = fitter.fit_ensemble(train_indices, FitOptions(FOLD_RECIPE, fitter.seed))
        supervised = fitter.fit_discriminant(train_indices)
        model = DiscriminantModel(fitter.residualizer, [unsupervised, supervised], ensemble)

        validation_rows = fitter.rows.take(validation_indices)
        components = model.predict_components(validation_rows)
        class_counts = fitter.y[train_indices].bincount(minlength=components.shape[2])
        log_priors = (class_counts + 0.5).log().log_softmax(0).to(components)
        fold_indices.append(validation_indices)
        fold_log_proba.append(torch.cat([components, log_priors.expand_as(components[:1])]))
        validation_y = fitter.y[validation_indices]
        folds.append(FoldEnsemble(ensemble, validation_rows.all_features, validation_y))
        report_progress("Cross-validating new columns", fold + 1, FOLD_COUNT)
        if sum(map(len, fold_indices)) >= SUFFICIENT_VALIDATION_ROWS:
            break
    return _CrossValidation(torch.cat(fold_indices), torch.cat(fold_log_proba, 1), folds)
