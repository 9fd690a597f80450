"""Private state of `nn.Module` and of PyTorch's wrappers around it."""

import sys

from torch import Tensor, nn

REPLICATE = "_replicate_for_data_parallel"

# (defining module, class, the attribute that holds the user's module)
_WRAPPERS = (
    ("torch.nn.parallel.distributed", "DistributedDataParallel", "module"),
    ("torch.nn.parallel.data_parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """Return the module inside one of PyTorch's wrappers, or `None` for any other module."""
    for home, name, attribute in _WRAPPERS:
        # A wrapper whose file was never imported has no instances.
        wrapper = getattr(sys.modules.get(home), name, None)
        if wrapper is not None and isinstance(module, wrapper):
            inner: nn.Module = getattr(module, attribute)
            return inner
    return None


def own_parameters(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the live dict of a module's own parameters."""
    return module._parameters  # type: ignore[return-value]


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the live dict of a module's own buffers."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return a module's children, with one entry for each name of a repeated child."""
    return module._modules


def is_flattened(parameter: Tensor) -> bool:
    """Whether the older `FullyShardedDataParallel` keeps this parameter in a flat one."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` swaps parameters in and out around this module's calls."""
    return hasattr(type(module), "_get_fsdp_state")
