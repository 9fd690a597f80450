"""Op rules against the ops' own Jacobians, with the examples on each axis of each operand in turn.

All axes have the same length, so that no rule can get by on shapes. An op whose Jacobian keeps the
examples apart must route exactly, and any other must be refused.
"""

import pytest
import torch
from torch import linalg, nn
from torch.nn import functional as F

import gradwire as gw
from gradwire.tracking.op_rules import elementwise
from tests.routing.reference import check
from tests.support import slow_except

pytestmark = pytest.mark.usefixtures("float64")
N = 3
ORDER = torch.tensor([2, 0, 1])


def regular(matrix):
    return matrix + 4 * torch.eye(N)


def factored(matrix):
    return linalg.lu_factor(regular(matrix))


def windows(x):
    return x.as_strided((N, 2, 2, N), (x.stride(0), x.stride(1), *x.stride()[1:]))


# A function, and the rank of each of its operands.
CALLS = {
    "addbmm": (torch.addbmm, 2, 3, 3),
    "addmm_": (lambda x, a, b: x.clone().addmm_(a, b), 2, 2, 2),
    "addmv_": (lambda x, a, b: x.clone().addmv_(a, b), 1, 2, 1),
    "addr": (torch.addr, 2, 1, 1),
    "baddbmm_": (lambda x, a, b: x.clone().baddbmm_(a, b), 3, 3, 3),
    "einsum": (lambda a, b: torch.einsum("ijk,kl->lji", a, b), 3, 2),
    "kron": (lambda a, b: torch.kron(a.contiguous(), b.contiguous()), 2, 2),
    "matmul": (torch.matmul, 3, 2),
    "multi_dot": (lambda *chain: linalg.multi_dot(chain), 2, 2, 2),
    "cholesky_solve": (lambda b, a: torch.cholesky_solve(b, regular(a)), 3, 3),
    "eigvalsh": (linalg.eigvalsh, 3),
    "inv_ex": (lambda a: linalg.inv_ex(regular(a))[0], 3),
    "lstsq": (lambda a, b: linalg.lstsq(regular(a), b)[0], 3, 3),
    "lu_solve": (lambda a, b: linalg.lu_solve(*factored(a), b), 3, 3),
    "matrix_norm": (lambda a: linalg.matrix_norm(a, dim=(0, 2)), 3),
    "matrix_power": (lambda a: linalg.matrix_power(a, 2), 3),
    "solve, from the right": (lambda a, b: linalg.solve(regular(a), b, left=False), 3, 3),
    "solve, vectors": (lambda a, b: linalg.solve(regular(a), b), 3, 2),
    "solve_triangular": (lambda a, b: linalg.solve_triangular(regular(a), b, upper=True), 3, 2),
    "svdvals": (linalg.svdvals, 4),
    "cross": (lambda a, b: linalg.cross(a, b, dim=1), 3, 3),
    "cumulative_trapezoid": (lambda y, x: torch.cumulative_trapezoid(y, x, dim=0), 2, 2),
    "diff": (lambda x, first: x.diff(dim=1, prepend=first), 3, 3),
    "hfft": (lambda x: torch.fft.hfft(x, N, 1), 3),
    "quantile": (lambda x: x.quantile(torch.tensor([0.2, 0.4, 0.9]), 1), 3),
    "renorm": (lambda x: x.renorm(2, 1, 0.1), 3),
    "softmax": (lambda x: x.softmax(1), 3),
    "sum_to_size": (lambda x: x.sum_to_size(N, 1), 3),
    "trapezoid": (lambda y: torch.trapezoid(y, dim=1), 3),
    "vander": (lambda x: linalg.vander(x)[..., 1:], 2),
    "as_strided, flat": (lambda x: x.as_strided((N * N, N), (N, 1)), 3),
    "as_strided, offset": (lambda x: x.as_strided((N, N), (1, N), N), 3),
    "as_strided, windows": (windows, 3),
    "atleast_3d": (torch.atleast_3d, 1),
    "cartesian_prod": (lambda x: torch.cartesian_prod(x, torch.ones(2))[:, 0], 1),
    "channel_shuffle": (lambda x: F.channel_shuffle(x.repeat(1, 2, 1), 2), 3),
    "column_stack": (lambda x: torch.column_stack([x, x.outer(torch.ones(2))]), 1),
    "diag": (torch.diag, 2),
    "diag_embed": (lambda x: x.diag_embed(dim1=1, dim2=0).diagonal(), 2),
    "diagonal": (lambda x: x.diagonal(0, 2, 0), 4),
    "diagonal_scatter": (lambda x: x.diagonal_scatter(x.diagonal().sin()), 3),
    "dstack": (lambda x: torch.dstack([x, x.sin()]), 1),
    "fftshift": (lambda x: torch.fft.fftshift(x, 1), 3),
    "gather, int32": (lambda x: x.gather(0, ORDER.int()[:, None].expand(N, N)), 2),
    "index_select": (lambda x: torch.index_select(index=ORDER, dim=1, input=x), 3),
    "meshgrid": (lambda x: torch.meshgrid(x, torch.ones(N), indexing="xy")[0], 1),
    "narrow_copy": (lambda x: x.narrow_copy(1, 1, 2), 3),
    "pad, circular": (lambda x: F.pad(x, (1, 2), "circular"), 3),
    "pad, reflect": (lambda x: F.pad(x, (1, 0, 2, 1), "reflect"), 3),
    "permute_copy": (lambda x: torch.permute_copy(x, (1, 2, 0)), 3),
    "pixel_unshuffle": (lambda x: F.pixel_unshuffle(x, N), 4),
    "rot90": (lambda x: x.rot90(1, (2, 0)), 3),
    "select_scatter": (lambda x: x.select_scatter(x[:, 0].sin(), 1, 2), 3),
    "slice_scatter": (lambda x: x.slice_scatter(x[:, :2].sin(), 1, 1), 3),
    "t_": (lambda x: x.clone().t_(), 1),
    "unbind_copy": (lambda x: torch.unbind_copy(x, 1)[0], 3),
    "unfold": (lambda x: F.unfold(x, 2), 4),
    "unfold_copy": (lambda x: torch.unfold_copy(x, 1, 2, 1), 3),
    "vstack": (lambda x: torch.vstack([x, x.expand(2, N)]), 1),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 2, 1), 4),
    "grid_sample": (
        lambda x, at: F.grid_sample(x, at[..., :2].sin() / 2, align_corners=True),
        4,
        4,
    ),
    "group_norm": (lambda x: F.group_norm(x, 1), 3),
}


class Between(nn.Module):
    """An op between two layers. The examples make one operand, and the others are parameters."""

    def __init__(self, function, ranks, operand, axis):
        super().__init__()
        self.function, self.operand, self.axis = function, operand, axis
        self.shape = (N,) * ranks[operand]
        self.first, self.last = nn.Linear(2, N ** (ranks[operand] - 1)), nn.Linear(1, 1)
        others = ranks[:operand] + ranks[operand + 1 :]
        self.others = nn.ParameterList(torch.rand((N,) * rank) for rank in others)

    def op(self, rows):
        operands = list(self.others)
        operands.insert(self.operand, rows.view(self.shape).movedim(0, self.axis))
        return self.function(*operands)

    def forward(self, x):
        return self.last(self.op(self.first(x).sigmoid()).unsqueeze(-1)).flatten()


def outcome(function, ranks, operand, axis):
    """Return whether the Jacobian keeps the examples apart, and whether routing accepts the op."""
    model, x = Between(function, ranks, operand, axis), torch.randn(N, 2)
    rows = model.first(x).sigmoid().detach()
    jacobian = torch.autograd.functional.jacobian(lambda r: model.op(r).flatten(), rows)
    reads = jacobian.abs().amax(-1).T > 1e-12  # by example and by entry of the result
    is_apart = bool((reads.sum(0) <= 1).all())

    def losses(m):
        out = m(x)
        return reads.double() @ (out + torch.arange(len(out))).sin()

    try:
        check(model, losses, N, "entries", rtol=1e-7)
    except gw.RoutingError:
        return is_apart, False
    return is_apart, True


@pytest.mark.parametrize("name", slow_except(CALLS, "addr", "as_strided, windows", "gather, int32"))
def test_a_rule_agrees_with_the_jacobian(name):
    if name == "narrow_copy" and torch.__version__ < "2.10":
        pytest.skip("this torch has no derivative for it")
    function, *ranks = CALLS[name]
    for operand, rank in enumerate(ranks):
        for axis in range(rank):
            is_apart, routes = outcome(function, ranks, operand, axis)
            assert routes == is_apart, (operand, axis)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:dropout")
def test_the_ops_listed_as_elementwise_are():
    tried = 0
    for name, spec in elementwise.OPS.items():
        home = torch.special if name.startswith("special_") else torch
        function = getattr(home, name.removeprefix("special_"), None) or getattr(F, name, None)
        if spec.broadcasts is None or spec.is_random(None) or function is None:
            continue
        for count in (1, 2, 3):
            operands = tuple(torch.rand(2, 2) for _ in range(count))
            try:
                jacobians = torch.autograd.functional.jacobian(function, operands)
                blocks = [block.reshape(4, 4).nan_to_num() for block in jacobians]
            except (TypeError, RuntimeError, AttributeError):
                continue  # it takes other arguments, or has no derivative
            tried += 1
            assert all(torch.equal(block, block.diag().diag()) for block in blocks), name
    assert tried > 100
