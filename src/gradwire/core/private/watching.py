# SHIM
# ruff: noqa
from gradwire.torch_compat.autograd import OutermostBackwardEnd as BackwardEnd
from gradwire.torch_compat.function_modes import no_torch_dispatch as undispatched
from gradwire.torch_compat.tensors import is_last_hook as is_last_hook

__all__ = ["BackwardEnd", "undispatched", "is_last_hook"]
