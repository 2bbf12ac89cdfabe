import pytest
import torch

from tabgrow.adaptation.discriminant.model import BASE, ENSEMBLE, SUPERVISED, UNSUPERVISED
from tabgrow.adaptation.discriminant.validation import Gain, fit_component_stack

ROW_INDICES = torch.arange(200)
Y = ROW_INDICES % 2


def make_log_proba(unsupervised_margin, supervised_margin, noise=0.0):
    """A margin is the true class's logit. The base model and the class priors have none."""
    row_noise = noise * (ROW_INDICES // 2 % 2 * 2 - 1).double()
    no_margin = torch.zeros_like(row_noise)
    supervised = supervised_margin + row_noise
    margins = [no_margin, unsupervised_margin + row_noise, supervised, supervised, no_margin]
    return (torch.stack(margins)[..., None] * torch.eye(2)[Y]).log_softmax(2)


def fit_stack(log_proba, has_unsupervised_evidence):
    return fit_component_stack(log_proba, Y, ROW_INDICES, len(Y), has_unsupervised_evidence)


def test_confirmed_gain_gives_supervised_components_full_weight():
    stack = fit_stack(make_log_proba(0.2, 1.0), has_unsupervised_evidence=False)
    assert stack.gain.is_confirmed
    assert stack.gain.mean > 0.3
    assert stack.weights[UNSUPERVISED] == 0
    assert stack.weights[SUPERVISED] + stack.weights[ENSEMBLE] > 1


def test_inconclusive_gain_gives_unsupervised_discriminant_half_weight():
    stack = fit_stack(make_log_proba(0.22, 0.22, noise=1.0), has_unsupervised_evidence=True)
    assert not stack.gain.is_confirmed
    assert stack.weights[UNSUPERVISED] == 0.5
    assert stack.weights[ENSEMBLE] > 0


def test_refuted_stack_falls_back_to_unsupervised_discriminant():
    log_proba = make_log_proba(0.1, -0.1, noise=0.2)
    stack = fit_stack(log_proba, has_unsupervised_evidence=True)
    assert stack.weights == [0, 1, 0, 0]
    losses = -log_proba[:, ROW_INDICES, Y].mean(1)
    assert stack.gain.mean == pytest.approx(float(losses[BASE] - losses[UNSUPERVISED]))


@pytest.mark.parametrize(("unsupervised_margin", "has_evidence"), [(-0.3, True), (0.3, False)])
def test_stack_is_rejected_without_a_usable_component(unsupervised_margin, has_evidence):
    stack = fit_stack(make_log_proba(unsupervised_margin, -0.1, noise=0.2), has_evidence)
    assert stack.weights is None
    assert not stack.gain.is_confirmed


def test_gain_standard_error_ignores_duplicates_within_a_group():
    before, after = make_log_proba(0.2, 0, noise=1.0)[:2]
    expected = Gain.from_log_proba(before, after, Y, ROW_INDICES)
    indices = ROW_INDICES.repeat(3)
    gain = Gain.from_log_proba(before[indices], after[indices], Y[indices], indices)
    assert gain.standard_error == pytest.approx(expected.standard_error)
