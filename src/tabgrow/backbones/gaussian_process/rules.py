"""Search for conjunctive rules, such as "a is high and b is not red", that explain the residuals.

The kernel gives a feature the same weight in all rows. A rule restricts it to a subset of them.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tabgrow.backbones.gaussian_process.features import LINEAR, MAX_RULE_TERMS, RULE, FeatureMap
from tabgrow.backbones.linear_algebra import multiply_matrices

RULES_PER_ROUND = 8
# How many of the most important features are candidates for each role.
MAX_PREMISES = 24
MAX_CONDITIONS = 128


def find_rules(
    features: FeatureMap, values: Tensor, importance: Tensor, alpha: Tensor, precision: Tensor
) -> tuple[FeatureMap, Tensor]:
    """Return new rules and their centered values (rule, row).

    Each adds one condition to a premise, which is a feature or an earlier rule. `alpha`
    (row, class) and `precision` (row,) are the gradient and the curvature of the loss.
    """
    is_condition = (features.kind != LINEAR) & (features.kind != RULE)
    candidates = _select_top_features(is_condition, importance, MAX_CONDITIONS)
    if len(candidates) < 2:
        return features.select_features(slice(0)), values[:0]
    premises = _make_premises(features, candidates, importance)
    derivatives = torch.cat([alpha.T, precision[None]])
    premise_derivatives = features.evaluate_rules(premises, values)[:, None] * derivatives
    candidate_values = values[candidates] + features.mean[candidates, None]
    gain, best_indices, sign = _find_best_splits(
        premise_derivatives, candidate_values, ridge=3 * precision.mean()
    )
    conditions = candidates[best_indices]
    terms = torch.cat([sign * (conditions[:, None] + 1), premises[:, :-1]], 1)

    order = gain.argsort(descending=True, stable=True)
    is_new = _mask_new_rules(terms[order], features.terms[features.kind == RULE])
    selected = order[is_new][:RULES_PER_ROUND]
    rule_values = features.evaluate_rules(terms[selected], values)
    # A rule is attributed to the column of its newest condition.
    rules = features.select_features(conditions[selected])._replace(
        kind=torch.full_like(selected, RULE),
        axis=features.axis.max() + 1 + torch.arange(len(selected), device=selected.device),
        mean=rule_values.mean(1),
        terms=terms[selected],
    )
    return rules, rule_values - rules.mean[:, None]


def _make_premises(features: FeatureMap, candidates: Tensor, importance: Tensor) -> Tensor:
    """Return the terms (premise, MAX_RULE_TERMS) of features, their negations, and short rules."""
    single_terms = pad(candidates[:MAX_PREMISES, None] + 1, (0, MAX_RULE_TERMS - 1))
    is_extensible = (features.kind == RULE) & (features.terms[:, -1] == 0)
    rule_indices = _select_top_features(is_extensible, importance, MAX_PREMISES)
    return torch.cat([single_terms, -single_terms, features.terms[rule_indices]])


def _find_best_splits(
    derivatives: Tensor, conditions: Tensor, ridge: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Split each premise's rows as gradient boosting does. Return the gain, condition and sign.

    `derivatives` (premise, class + 1, row) has the gradients of the loss, and then its curvature.
    `conditions` is (condition, row).
    """
    total_sums = derivatives.sum(2, keepdim=True)
    true_sums = multiply_matrices(derivatives.flatten(0, 1), conditions.T)
    true_sums = true_sums.unflatten(0, derivatives.shape[:2])
    branch_gains = _compute_gain(torch.stack([true_sums, total_sums - true_sums]), ridge)
    gain, best_indices = (branch_gains.sum(0) - _compute_gain(total_sums, ridge)).max(1)
    is_negated = (branch_gains[1] > branch_gains[0]).gather(1, best_indices[:, None])
    return gain, best_indices, 1 - 2 * is_negated


def _select_top_features(is_eligible: Tensor, importance: Tensor, max_count: int) -> Tensor:
    indices = is_eligible.nonzero()[:, 0]
    return indices[importance[indices].topk(min(max_count, len(indices))).indices]


def _compute_gain(sums: Tensor, ridge: Tensor) -> Tensor:
    """Return G^2 / (H + ridge): twice the decrease in loss from a separate offset for the rows."""
    return sums[..., :-1, :].square().sum(-2) / (sums[..., -1, :] + ridge)


def _mask_new_rules(terms: Tensor, existing_terms: Tensor) -> Tensor:
    """Return True for each rule that equals no existing or earlier rule, in any order of terms."""
    sorted_terms = torch.cat([existing_terms, terms]).sort(1).values
    is_equal = (sorted_terms[len(existing_terms) :, None] == sorted_terms).all(2)
    return ~is_equal.tril(len(existing_terms) - 1).any(1)
