"""Sums and selections whose results are bitwise reproducible on CUDA as well as on the CPU.

On CUDA, `index_add`, `scatter_add`, weighted `bincount`, `cumsum` and the gradient of
`index_select` add floats in an order that varies between runs. Feature selection amplifies that
rounding into a different model. `torch.use_deterministic_algorithms` is global state, which belongs
to the user, so each function here picks the operation that is deterministic on its device.
"""

from torch import Tensor


def sum_by_index(values: Tensor, index: Tensor, size: int | None = None) -> Tensor:
    """Return the sum of `values[index == i]` in row `i`. The result has `size` rows, if given."""
    sums = values.new_zeros(int(index.max()) + 1 if size is None else size, *values.shape[1:])
    if values.device.type == "cpu":
        return sums.index_add_(0, index, values)
    return sums.index_put_((index,), values, accumulate=True)


def select_rows(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[index]`, with a deterministic gradient where `index` has duplicates."""
    if values.requires_grad and values.device.type != "cpu":
        return values[index]
    return values.index_select(0, index)


def compute_cumsum(values: Tensor, dim: int = 0) -> Tensor:
    """Return `values.cumsum(dim)`. CUDA's is nondeterministic only for a single sequence."""
    if values.numel() == values.shape[dim]:
        return values.cpu().cumsum(dim).to(values.device)
    return values.cumsum(dim)
