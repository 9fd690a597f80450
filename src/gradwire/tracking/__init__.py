"""Follow which example each entry of each tensor belongs to, through a forward pass.

`mode.py` sees every op, and `op_rules/table.py` says what the op is. `tracker.py` runs the op,
applies its rule (`propagate.py`), and puts the resulting tag (`tags.py`) on the result.
Nothing here knows about regions, or about what is done with a parameter's gradient.
"""
