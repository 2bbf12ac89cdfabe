"""A fast, deterministic approximation of principal components."""

import torch
from torch import Tensor


def compute_leading_directions(matrix: Tensor, rank: int) -> Tensor:
    """Reduce `matrix` to at most `rank` columns, approximately preserving `matrix @ matrix.T`."""
    if matrix.shape[1] <= rank:
        return matrix
    # Subspace iteration from a fixed pseudorandom matrix, so that no generator is needed.
    grid = torch.arange(len(matrix) * rank, device=matrix.device, dtype=torch.float64)
    sketch = (0.7 * grid.square()).sin().reshape(-1, rank)
    sketch = sketch[:, : len(matrix)].to(matrix.dtype)
    for _ in range(3):
        sketch = matrix @ torch.linalg.qr(matrix.T @ sketch).Q
    return sketch
