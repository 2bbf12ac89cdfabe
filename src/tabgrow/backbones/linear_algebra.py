"""The dense linear algebra that dominates the time of a fit."""

import torch
from torch import Tensor

# PyTorch dispatches matrix products to MKL, which uses only half of an AMD processor's vector
# width. oneDNN uses all of it, but compiles a kernel per shape, so only large products are faster.
# On Intel processors MKL is faster. Only AMD's have SSE4a.
MIN_ONEDNN_MULTIPLICATIONS = 2**21
_PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and all(
    torch.cpu.get_capabilities().get(name) for name in ("sse4a", "avx2")
)
MAX_CHOLESKY_ATTEMPTS = 6
MAX_DIRECT_INVERSION_SIZE = 192


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for two matrices, using the fastest backend."""
    is_large = left.numel() * right.shape[1] >= MIN_ONEDNN_MULTIPLICATIONS
    if not (_PREFERS_ONEDNN and is_large and left.is_cpu and left.dtype == torch.float32):
        return left @ right
    return _OneDnnProduct.apply(left, right)


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, *inputs: Tensor) -> Tensor:
        left, right = inputs
        ctx.save_for_backward(left, right)
        if not (right.is_contiguous() or right.T.is_contiguous()):
            right = right.contiguous()  # otherwise oneDNN uses its slow reference implementation
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")

    @staticmethod
    def backward(
        ctx: torch.autograd.function.FunctionCtx, *grads: Tensor
    ) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors  # type: ignore[attr-defined]
        needs_left, needs_right = ctx.needs_input_grad  # type: ignore[attr-defined]
        return (
            multiply_matrices(grads[0], right.T) if needs_left else None,
            multiply_matrices(left.T, grads[0]) if needs_right else None,
        )


def compute_cholesky_(matrix: Tensor, jitter: Tensor) -> Tensor:
    """Add `jitter` to the diagonal of the symmetric `matrix`, and return its lower factor."""
    for _ in range(MAX_CHOLESKY_ATTEMPTS):
        matrix.diagonal().add_(jitter)
        factor, error_code = torch.linalg.cholesky_ex(matrix.T)  # column-major, to avoid a copy
        if not error_code:
            return factor
        jitter = 10 * jitter  # float32 rounding can make a nearly singular matrix indefinite
    raise FloatingPointError(
        f"The kernel matrix of shape {tuple(matrix.shape)} is not positive definite, even after "
        f"adding jitter to its diagonal {MAX_CHOLESKY_ATTEMPTS} times."
    )


def invert_from_cholesky(factor: Tensor) -> Tensor:
    """Return (L L')^-1 for the lower triangular `factor` L."""
    return torch.cholesky_inverse(factor).T


def invert_lower_triangular(matrix: Tensor) -> Tensor:
    """Return the inverse, by recursive block inversion if `matrix` is large."""
    if len(matrix) <= MAX_DIRECT_INVERSION_SIZE:
        identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
        return torch.linalg.solve_triangular(matrix, identity, upper=False)
    half = len(matrix) // 2
    top_left = invert_lower_triangular(matrix[:half, :half])
    bottom_right = invert_lower_triangular(matrix[half:, half:])
    bottom_left = multiply_matrices(bottom_right, multiply_matrices(matrix[half:, :half], top_left))
    inverse = torch.zeros_like(matrix)
    inverse[:half, :half] = top_left
    inverse[half:, half:] = bottom_right
    inverse[half:, :half] = bottom_left.neg_()
    return inverse
