# SHIM
# ruff: noqa
from gradwire.torch_compat.autograd import backward_id as backward_id
from gradwire.torch_compat.autograd import running_node as running_node
from gradwire.torch_compat.autograd import retains_graph as keeps_graph
from gradwire.torch_compat.autograd import next_node_number as next_node_number
from gradwire.torch_compat.autograd import in_func_transform as transforming
from gradwire.torch_compat.autograd import node_number as node_number
from gradwire.torch_compat.autograd import will_run as will_run
from gradwire.torch_compat.autograd import after_backward as after_backward
from gradwire.torch_compat.autograd import direct_apply as direct_apply
from gradwire.torch_compat.function_modes import no_torch_function as unobserved
from gradwire.torch_compat.tensors import version as version
from gradwire.torch_compat.tensors import base_of as base_of
from gradwire.torch_compat.tensors import alias_of as alias_of
from gradwire.torch_compat.tensors import has_own_dispatch as has_own_dispatch
from gradwire.torch_compat.tensors import mark_as_parameter as pass_for_parameter
from gradwire.torch_compat.tensors import storage_id as memory_of
from gradwire.torch_compat.tensors import adopt_history as adopt
from gradwire.torch_compat.tensors import allow_in_place as allow_in_place
from gradwire.torch_compat.tensors import version_probe as version_witness
from gradwire.torch_compat.tensors import is_from_one_view_write as is_from_one_view_write
from gradwire.torch_compat.tensors import func_unwrapped as untransformed
from gradwire.torch_compat.checkpoint import in_recomputation as in_recomputation

__all__ = [
    "backward_id",
    "running_node",
    "keeps_graph",
    "next_node_number",
    "transforming",
    "node_number",
    "will_run",
    "after_backward",
    "direct_apply",
    "unobserved",
    "version",
    "base_of",
    "alias_of",
    "has_own_dispatch",
    "pass_for_parameter",
    "memory_of",
    "adopt",
    "allow_in_place",
    "version_witness",
    "is_from_one_view_write",
    "untransformed",
    "in_recomputation",
]
