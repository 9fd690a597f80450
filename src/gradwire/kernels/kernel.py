"""What a kernel must say about its op.

A *row* is a part of the input that the op treats on its own: a token's features for a linear
layer, or an image for a convolution.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

Needs = tuple[bool, bool]
"""Whether the weight's and the bias's gradient are wanted."""

Gradients = tuple[Tensor | None, Tensor | None]
"""The weight's and the bias's gradient."""


class KernelTraits(NamedTuple):
    """Facts about an op that allow or forbid a shortcut.

    Attributes:
        is_linear: The output is a sum of products of input and weight entries, plus the bias.
            Autocast runs such ops in low precision.
        is_matmul: It is linear, and each row is a vector that is multiplied by a matrix.
        is_lookup: Each row is an index that selects one slice of the weight's axis 0.
        is_sparse: The weight's gradient is a sparse tensor.
        mixes_rows: A row's result or gradient depends on the other rows after all.
    """

    is_linear: bool = False
    is_matmul: bool = False
    is_lookup: bool = False
    is_sparse: bool = False
    mixes_rows: bool = False


class Kernel(Protocol):
    """An op of one input, a weight and a bias, with its other arguments.

    Kernels are named tuples, so that a compiled graph can describe them in constants.
    """

    def traits(self) -> KernelTraits:
        """Describe the op."""

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Run the op."""

    def row_dims(self, out_ndim: int) -> int:
        """Count the leading axes that list the rows. The input and the output share them."""

    def units(self, weight_dim: int) -> tuple[bool, int] | None:
        """Return the axis of an activation that an axis of the weight corresponds to, if any.

        The result is `(True, axis)` for the output and `(False, axis)` for the input, with the
        axis counted from the end.
        """

    def prepare(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Do the part of `gradients` that needs all the rows, before some are chosen."""

    def gradients(self, x: Tensor, grad: Tensor, shape: tuple[int, ...], needs: Needs) -> Gradients:
        """Return what prepared rows give to a weight of this shape, and to the bias."""


class KernelCall(NamedTuple):
    """One call of an op, read as a kernel and its operands."""

    kernel: Kernel
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
