"""Initialize a wider backbone from a trained one, preserving the function that it computes."""

import torch
from torch import nn

from tabgrow.backbones.gaussian_process.network import GaussianProcessBackbone

SYMMETRY_NOISE = 0.3  # relative to the RMS weight; it lets the copies of a unit diverge in training


@torch.no_grad()
def copy_expanded_weights(
    source: GaussianProcessBackbone, destination: GaussianProcessBackbone
) -> None:
    """Make `destination`, whose widths equal or double those of `source`, compute the same outputs.

    Each hidden unit is duplicated at the adjacent index, which leaves layer norms and chunks
    unchanged. In each layer, the hidden inputs must precede the inputs of fixed width.
    """
    for source_layer, layer in zip(source.modules(), destination.modules(), strict=True):
        if isinstance(layer, nn.Linear):
            assert isinstance(source_layer, nn.Linear)
            _copy_expanded_layer(source_layer, layer)


def _copy_expanded_layer(source: nn.Linear, destination: nn.Linear) -> None:
    duplicated_input_count = destination.in_features - source.in_features
    output_factor = destination.out_features // source.out_features
    weight = source.weight.repeat_interleave(output_factor, 0)

    # The weights of an input's two copies sum to the original weight.
    halved = weight[:, :duplicated_input_count] / 2
    noise = SYMMETRY_NOISE * halved.square().mean().sqrt() * torch.randn_like(halved)
    interleaved = torch.stack([halved + noise, halved - noise], 2).flatten(1)
    destination.weight.copy_(torch.cat([interleaved, weight[:, duplicated_input_count:]], 1))
    if source.bias is not None:
        destination.bias.copy_(source.bias.repeat_interleave(output_factor))
