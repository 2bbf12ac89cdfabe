"""Recognise allocation failures, which native libraries raise under several exception types."""

import errno
import re

# PyTorch's CPU errors have no type of their own, and this module must not import PyTorch.
_ALLOCATION_FAILURE = re.compile(
    r"DefaultCPUAllocator: "
    r"|std::bad_alloc|bad allocation"  # C++, on Unix and on Windows
    r"|CUDA (error: )?out of memory|_STATUS_ALLOC_FAILED"  # PyTorch, the driver, cuBLAS, cuSOLVER
    # oneDNN; "could not create a primitive descriptor" means an unsupported operation instead.
    r"|could not create a primitive$"
    r"|can't start new thread|Failed to launch worker thread"  # Python and Arrow: no stack
    r"|failed to map segment from shared object",  # the dynamic loader, in a deferred import
    re.MULTILINE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error`, or an exception in its `__cause__` chain, is a failed allocation."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    # The message of a ValueError can quote the user's data.
    if not isinstance(error, ValueError) and _ALLOCATION_FAILURE.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def raise_if_out_of_memory(error: BaseException) -> None:
    """Call this before reporting `error` as a corrupt file."""
    if is_out_of_memory(error):
        raise error
