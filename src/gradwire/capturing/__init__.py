"""Record the inputs, outputs and gradients of module calls.

`capture` is the public side. `eager` and `traced` fill a `Record` for each call.
"""
