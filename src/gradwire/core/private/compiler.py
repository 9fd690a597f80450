# SHIM
# ruff: noqa
from gradwire.torch_compat.dynamo import CHECKPOINT_OP as CHECKPOINT_OP
from gradwire.torch_compat.dynamo import trace_time_constant as constant
from gradwire.torch_compat.dynamo import inline_only_recursively as never_a_frame
from gradwire.torch_compat.dynamo import with_side_effects as with_side_effects
from gradwire.torch_compat.dynamo import in_compiled_graph as in_compiled_graph

__all__ = ["CHECKPOINT_OP", "constant", "never_a_frame", "with_side_effects", "in_compiled_graph"]
