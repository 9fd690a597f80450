# SHIM
# ruff: noqa
from gradwire.torch_compat.dynamo import OLD_DYNAMO as OLD_DYNAMO
from gradwire.torch_compat.dynamo import set_frame_compiler as set_frame_compiler
from gradwire.torch_compat.dynamo import inline_only as inline_only
from gradwire.torch_compat.dynamo import raise_recursion_limit as make_room
from gradwire.torch_compat.dynamo import call_now_on_old_dynamo as also_while_tracing
from gradwire.torch_compat.dynamo import graph_break as leave_to_eager
from gradwire.torch_compat.dynamo_tensors import (
    traced_version_and_storage as traced_version_and_memory,
)
from gradwire.torch_compat.dynamo_tensors import refuse_stale_copy as refuse_if_they_part
from gradwire.torch_compat.dynamo_tensors import assert_on_device as assert_on_device
from gradwire.torch_compat.dynamo_tensors import snapshot as snapshot
from gradwire.torch_compat.dynamo_tensors import keep_in_forward as keep_in_forward

__all__ = [
    "OLD_DYNAMO",
    "set_frame_compiler",
    "inline_only",
    "make_room",
    "also_while_tracing",
    "leave_to_eager",
    "traced_version_and_memory",
    "refuse_if_they_part",
    "assert_on_device",
    "snapshot",
    "keep_in_forward",
]
