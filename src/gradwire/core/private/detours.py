# SHIM
# ruff: noqa
from gradwire.torch_compat import dynamo_modes


def show_every_op(kind: type) -> None:
    dynamo_modes.show_every_op(kind)
    dynamo_modes.patch_dynamo()


__all__ = ["show_every_op"]
