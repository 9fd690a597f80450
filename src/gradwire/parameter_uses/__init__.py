"""Where a tracked parameter meets examples, and how that use's rows become its gradient.

The op runs with the parameter detached, so that autograd computes the whole input gradient and
nothing else. A node beside the op (`nodes.py`) hands the output gradient to a strategy
(`reduction.py`), and sends the result through the parameter's gate (`gates.py`).

`handler.py` chooses for each op between `kernel.py`, `broadcast.py`, `recompute.py` and, if no
operand holds examples, `derived/`.
"""
