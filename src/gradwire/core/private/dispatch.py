# SHIM
# ruff: noqa
from gradwire.torch_compat.autograd import FSDP_IDENTITY as PASS_THROUGH
from gradwire.torch_compat.autograd import running_function as running_function
from gradwire.torch_compat.autograd import in_func_transform as transforms_active
from gradwire.torch_compat.autograd import node_number as node_number
from gradwire.torch_compat.autograd import next_node_number as next_node_number
from gradwire.torch_compat.autograd import run_early as run_early
from gradwire.torch_compat.autograd import after_backward as after_backward
from gradwire.torch_compat.autograd import force_enable_grad as recording
from gradwire.torch_compat.function_modes import operator_name as registered_name
from gradwire.torch_compat.function_modes import without_override_check as opened
from gradwire.torch_compat.function_modes import off_the_stack as off_the_stack
from gradwire.torch_compat.tensors import version_or_zero as version_of
from gradwire.torch_compat.tensors import register_first_hook as hook_first
from torch import Tensor


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


__all__ = [
    "PASS_THROUGH",
    "running_function",
    "transforms_active",
    "node_number",
    "next_node_number",
    "run_early",
    "after_backward",
    "recording",
    "registered_name",
    "opened",
    "off_the_stack",
    "version_of",
    "hook_first",
    "base_of",
]
