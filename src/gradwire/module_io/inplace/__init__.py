"""Run a `CallHandler` around a call, and keep the model's in-place ops right.

A handler replaces tensors with new ones, so an in-place op on either no longer updates the other's
`grad_fn`. `aliases` repairs that in eager mode, with `shared_outputs` for outputs that share memory
with another live tensor. `copies` does so under `torch.compile` and `torch.func`. What cannot be
repaired raises a `GradwireError`.
"""
