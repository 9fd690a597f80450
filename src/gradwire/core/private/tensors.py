"""Private state of tensors and their hooks."""

import torch
from torch import Tensor


def is_transformed(tensor: Tensor) -> bool:
    """Whether the tensor stands for a batch under `vmap` or `is_grads_batched`."""
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(
        tensor
    )


def reconnect_hooks(tensor: Tensor) -> None:
    """Make a leaf's hooks fire again: `swap_tensors` keeps the dicts, but autograd forgets them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)


def is_view(tensor: Tensor) -> bool:
    """Whether the tensor was cut from another, as a gradient in a flat buffer is."""
    return tensor._is_view()
