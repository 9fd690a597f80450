"""Treat the calls of an op inside a module's forward as the calls of a module.

`sites` says which calls `gw.op` means. While such a module runs, the `TorchFunctionMode` in `mode`
passes each of them through the same interceptors that a module's call goes through. `attention`
spells out a fused attention, so that it has a softmax to select.
"""
