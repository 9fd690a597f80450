"""What an op family has to say about itself."""

from typing import NamedTuple, Protocol

from torch import Tensor

Needs = tuple[bool, bool]
"""Whether the weight's and the bias's gradient are wanted."""

Gradients = tuple[Tensor | None, Tensor | None]


class Kernel(Protocol):
    """An op of one input, a weight and a bias. Kernels are named tuples of plain values."""

    @property
    def autocasts(self) -> bool:
        """Whether autocast runs the op in low precision."""

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Run the op."""

    def row_dims(self, out_ndim: int) -> int:
        """Count the leading axes, common to input and output, that the op treats one by one."""

    def units(self, weight_dim: int) -> tuple[bool, int] | None:
        """Name the activation axis that a weight axis follows: `(the output's?, axis < 0)`."""

    def prepare(self, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Do the part of `gradients` that needs the whole batch."""

    def gradients(self, x: Tensor, grad: Tensor, shape: tuple[int, ...], needs: Needs) -> Gradients:
        """Return the gradients of a weight of this shape and of the bias, from prepared rows."""


class Layer(NamedTuple):
    """One call, read as a kernel and its operands."""

    kernel: Kernel
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
