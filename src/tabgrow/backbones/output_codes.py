"""Error-correcting output codes: one many-class task as several tasks of a few class groups."""

from dataclasses import replace

import torch
from torch import Generator, Tensor
from torch.nn.functional import one_hot

from tabgrow.backbones.protocol import Support

DECODING_ITERATIONS = 30


def make_output_code(n_classes: int, length: int, symbols: int, generator: Generator) -> Tensor:
    """Return the group index (task, class), below `symbols`, for at least `length` tasks.

    A task assigns the classes round-robin, so its group sizes differ by at most one. It takes them
    in the order of their codeword prefixes, so it evenly splits every set with an equal prefix.
    After log(n_classes) tasks all prefixes are unique, and a new shuffle starts the next block.
    Each block thus adds one to the Hamming distance between any two codewords. The first block is
    always completed, even if that exceeds `length`.
    """
    tasks: list[Tensor] = []
    round_robin = torch.arange(n_classes) % symbols
    while len(tasks) < length:
        is_first_block = not tasks
        order = torch.randperm(n_classes, generator=generator)
        prefixes = torch.zeros_like(order)
        while len(prefixes.unique()) < n_classes and (is_first_block or len(tasks) < length):
            order = order[torch.randperm(n_classes, generator=generator)]
            order = order[prefixes[order].argsort(stable=True)]
            tasks.append(torch.empty_like(order).scatter_(0, order, round_robin))
            prefixes = prefixes * symbols + tasks[-1]
    return torch.stack(tasks)


def relabel_by_group(support: Support, groups: Tensor) -> Support:
    """Return `support` with each class replaced by its entry in `groups` (class,)."""
    return replace(support, y=groups[support.y], n_classes=int(groups.max()) + 1)


def decode_output_code(group_log_proba: Tensor, code: Tensor, weight_per_class: Tensor) -> Tensor:
    """Return log probabilities (query, class), given `group_log_proba` (task, query, group).

    Expectation maximization finds the class probabilities whose sums over the groups best match
    the tasks' predictions. It starts from the class priors, so uninformative tasks give the priors.
    """
    dtype = group_log_proba.dtype
    membership = one_hot(code, group_log_proba.shape[2]).transpose(0, 1).flatten(1).to(dtype)
    group_proba = group_log_proba.exp().transpose(0, 1).flatten(1) / len(code)
    priors = ((weight_per_class + 1e-9) / weight_per_class.sum()).to(dtype)
    proba = priors.expand(len(group_proba), -1)
    for _ in range(DECODING_ITERATIONS):
        proba = proba * ((group_proba / (proba @ membership + 1e-12)) @ membership.T)
    return (proba + 1e-9).log().log_softmax(1)
