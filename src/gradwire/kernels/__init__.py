"""Layers whose weight gradient can be computed from chosen rows, apart from the input gradient.

A file here has a `Kernel` and a parser, which reads a call of the op as a `KernelCall`. The op
table names the parser. CONTRIBUTING.md shows how to add one.
"""

from gradwire.kernels.call import Call
from gradwire.kernels.kernel import Gradients, Kernel, KernelCall, Needs

__all__ = ["Call", "Gradients", "Kernel", "KernelCall", "Needs"]
