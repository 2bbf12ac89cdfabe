"""The optimizers follow their published update rules."""

import pytest
import torch

from tabgrow.utils.optimizers import SOAP, AdamW


@pytest.mark.parametrize("is_contiguous", [True, False])
def test_adamw_follows_update_rule_and_skips_parameters_without_gradient(is_contiguous):
    generator = torch.Generator().manual_seed(0)
    initial = torch.randn(3, 5, generator=generator).T
    initial = initial.contiguous() if is_contiguous else initial
    parameter, unused = (initial.clone().requires_grad_() for _ in range(2))
    optimizer = AdamW([parameter, unused], learning_rate=0.1, weight_decay=0.05)
    optimizer.step()  # no parameter has a gradient yet
    expected, first_moment, second_moment = initial, 0, 0
    for step in range(1, 31):
        parameter.grad = gradient = torch.randn(3, 5, generator=generator).T
        optimizer.step(learning_rate_multiplier=0.5)

        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient**2
        denominator = (second_moment / (1 - 0.999**step)).sqrt() + 1e-8
        update = first_moment / (1 - 0.9**step) / denominator
        expected = expected - 0.5 * 0.1 * (update + 0.05 * expected)
    assert torch.allclose(parameter, expected, atol=1e-5)
    assert torch.equal(unused, initial)


def test_soap_resumes_from_state_with_identical_updates():
    gradients = torch.randn(25, 12, generator=torch.Generator().manual_seed(0))

    def run_steps(optimizer, step_numbers):
        for step_number in step_numbers:
            optimizer.step(gradients[step_number], 0.1, step_number)

    original = SOAP({"weight": torch.zeros(4, 3)})
    run_steps(original, range(1, 13))
    assert not torch.equal(original.state["weight.left_basis"], torch.eye(4))
    resumed = SOAP({"weight": original.parameters["weight"].clone()})
    resumed.state = {key: tensor.clone() for key, tensor in original.state.items()}
    run_steps(original, range(13, 25))
    run_steps(resumed, range(13, 25))
    assert torch.equal(resumed.parameters["weight"], original.parameters["weight"])
