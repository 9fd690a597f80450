"""Small models that use a parameter in every way that users' own code does."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

N = 4  # every axis has this length, so that no shape gives the examples away


class Custom(nn.Module):
    """Runs `body` between two linear layers."""

    def __init__(self, body):
        super().__init__()
        self.body, self.first, self.last = body, nn.Linear(N, N), nn.Linear(N, N)
        self.s, self.v = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.randn(N))
        self.w, self.k = nn.Parameter(torch.randn(N, N)), nn.Parameter(torch.randn(N, N, N))

    def forward(self, x):
        return self.last(self.body(self, self.first(x)).tanh())


def _loop(m, x):
    h, out = torch.zeros(N, N, device=x.device), torch.zeros(N, N, N, device=x.device)
    for t in range(N):
        h = torch.tanh(F.linear(x[:, t], m.w) + h @ m.k[0] + m.v)
        out[:, t] = h
    return out


def _example_by_example(m, x):
    return torch.stack([F.linear(torch.cat([m.v[None], row]), m.w) for row in x])


def _two_views(m, x):
    first, second = F.linear(torch.cat([x, x.flip(1)]), m.w).chunk(2)
    return first * second


def _experts(m, x):
    flat = x.flatten(0, 1)
    choice, out = (flat @ m.w).argmax(-1), torch.zeros_like(flat)
    for e in range(N):
        out[choice == e] += flat[choice == e] @ m.k[e]
    return out.view_as(x)


def _shuffled(m, x):
    order = torch.tensor([2, 0, 3, 1])
    return F.linear(x[order], m.w)[order.argsort()]


def _written_by_views(m, x):
    out = torch.zeros(N, N, N)
    for i in range(N):
        out[N - 1 - i].copy_(x[i])
    return F.linear(out, m.w).flip(0)


def _mask_token(m, x):
    x = x.clone()
    x[:, 0] = m.v
    x[x[..., 0] > 0.3] = m.w[1]
    return x


def _weights_in_place(m, x):
    table = m.w * 2
    table += m.v
    table[0] = m.v.square()
    position = table.relu_().expand(N, N, N).clone()
    position += x
    return position


def _scaled_in_place(m, x):
    return F.linear(x, m.w).mul_(m.v).add_(m.s).relu_()


def _edited_weights(m, x):
    table = torch.ones(N, N)
    table[3].copy_(m.w[0])
    table[0] += m.v
    row = table[1]
    table[1][2] = m.s
    table[2:] *= m.w[2:]
    table.diagonal().mul_(3)
    row.unsqueeze_(0)
    F.dropout(table[:].t_(), training=False)[0] *= 2
    return x @ table + row


def _edited_without_gradients(m, x):
    signs, clamped, cut = m.w.clone(), m.v * 2, m.k * 2
    signs.data = signs.data.sign()
    with torch.no_grad():
        clamped.clamp_(-0.5, 0.5)
    clamped.detach()[0] = 0.3
    return (x @ signs.sin()) * clamped.exp() + x @ cut.detach_()[0]


def _soft_prompts(m, x):
    flat = x.flatten(0, 1).clone()
    flat[x[..., 0].argmax(1) + N * torch.arange(N)] = m.w
    where = F.one_hot(x[..., 1].argmax(1), N).bool()[..., None].expand_as(x)
    return flat.view_as(x).masked_scatter(where, m.k[0])


def _weights_for_each_example(m, x):
    kernels = (m.w * x.mean(1)[:, None]).reshape(N * N, N, 1)
    return F.conv1d(x.reshape(1, N * N, N), kernels, groups=N).view(N, N, N)


def _distributions(m, x):
    single = torch.distributions.Normal(x, m.v.exp(), validate_args=False)
    factor = m.w.tril(-1) + torch.eye(N)
    joint = torch.distributions.MultivariateNormal(m.v, scale_tril=factor, validate_args=False)
    return single.log_prob(x.detach().sin()) * 0.1 + joint.log_prob(x)[..., None] * 0.01


def _less_common_ops(m, x):
    x = torch.dstack([torch.linalg.cross(x[..., :3], x[..., 1:]), x.quantile(0.5, -1, True)])
    x = torch.fft.fftshift(x, dim=-1) / torch.linalg.matrix_norm(x, keepdim=True)
    x = nn.utils.rnn.pad_sequence([row[: n + 1] for n, row in enumerate(x)], batch_first=True)
    x = x + torch.diag_embed(F.pairwise_distance(x, m.v)) * x.new_tensor([1, 2, 3, 4])
    return torch.cat(torch.atleast_2d(x).hsplit(2)[::-1], 1)


BODIES = {
    "functional": lambda m, x: F.linear(x, m.w, m.v),
    "keywords": lambda m, x: F.linear(input=x, weight=m.w, bias=m.v),
    "addmm": lambda m, x: torch.addmm(m.v, x.view(-1, N), m.w).view(N, N, N),
    "addmm scaled": lambda m, x: torch.addmm(m.v, x.view(-1, N), m.w, beta=2, alpha=3).view(
        N, N, N
    ),
    "matmul": lambda m, x: x @ m.w,
    "transposed weight": lambda m, x: x @ m.w.T,
    "weight on the left": lambda m, x: m.w @ x,
    "vector": lambda m, x: x * (x @ m.v)[..., None],
    "batched weight": lambda m, x: (x.transpose(0, 1) @ m.k).transpose(0, 1),
    "tied": lambda m, x: F.linear(x, m.last.weight) @ m.first.weight,
    "einsum": lambda m, x: torch.einsum("btc,cd->tdb", x, m.w).mul(m.v[:, None]).permute(2, 0, 1),
    "einsum of three": lambda m, x: torch.einsum("...i,ijk,...j", x, m.k, x.cos()),
    "tensordot": lambda m, x: torch.tensordot(x, m.k, 2),
    "bilinear": lambda m, x: F.bilinear(x, x.sin(), m.k, m.v),
    "elementwise": lambda m, x: (x * (1 + m.v) + m.w) / m.s.exp() - m.v.where(x > 0, x),
    "same shape as the batch": lambda m, x: x * m.k,
    "prelu": lambda m, x: F.prelu(x, m.v),
    "cdist": lambda m, x: torch.cdist(x, m.w),
    "masked fill": lambda m, x: x.masked_fill(x > 0, m.s),
    "class token": lambda m, x: torch.cat([m.v.expand(N, 1, N), x], 1),
    "table look-up": lambda m, x: x + m.w[x.argmax(-1)],
    "learned queries": lambda m, x: F.scaled_dot_product_attention(m.w, x, x),
    "learned memory": lambda m, x: F.scaled_dot_product_attention(x, m.w, m.k[0], m.k[1]),
    "position dropout": lambda m, x: x + F.dropout(m.w, 0.5) + F.alpha_dropout(m.v, 0.5, True),
    "detached": lambda m, x: x * m.v.detach() + (m.w - m.w.detach()),
    "time-major": lambda m, x: F.linear(x.transpose(0, 1), m.w).transpose(0, 1),
    "time-major rows": lambda m, x: (
        (x.transpose(0, 1).flatten(0, 1) @ m.w).view(N, N, N).transpose(0, 1)
    ),
    "flipped": lambda m, x: F.linear(x.flip(0), m.w).flip(0),
    "rolled": lambda m, x: F.linear(x.roll(1, 0), m.w).roll(-1, 0),
    "split example axis": lambda m, x: (
        (x.view(2, 2, N, N).transpose(0, 1) @ m.w).transpose(0, 1).flatten(0, 1)
    ),
    "repeated": lambda m, x: (x.repeat_interleave(2, 0) @ m.w).view(N, 2, N, N).sum(1),
    "tiled": lambda m, x: (x.repeat(2, 1, 1) @ m.w).view(2, N, N, N).sum(0),
    "last token": lambda m, x: x[torch.arange(N), torch.tensor([1, 3, 0, 2])] @ m.w,
    "gathered": lambda m, x: x.gather(1, x.argsort(1)) @ m.w,
    "normalised": lambda m, x: F.normalize(x, dim=-1) @ F.normalize(m.w),
    "fourier": lambda m, x: torch.fft.irfft(torch.fft.rfft(x) * m.v[:3]),
    "solved": lambda m, x: torch.linalg.solve(x.tanh() + 5 * torch.eye(N), m.k),
    "edited weights": _edited_weights,
    "edited without gradients": _edited_without_gradients,
    "soft prompts": _soft_prompts,
    "weights for each example": _weights_for_each_example,
    "distributions": _distributions,
    "selected rows": lambda m, x: m.w.index_select(0, x.argmax(-1).flatten()).view(N, N, N) + x,
    "windows": lambda m, x: x.as_strided((N, 3, 2, N), (N * N, N, N, 1)) @ m.w,
    "less common ops": _less_common_ops,
    "loop": _loop,
    "example by example": _example_by_example,
    "two views": _two_views,
    "experts": _experts,
    "shuffled": _shuffled,
    "written by views": _written_by_views,
    "mask token": _mask_token,
    "weights in place": _weights_in_place,
    "scaled in place": _scaled_in_place,
}

LAYERS = {
    "conv1d": (lambda: nn.Conv1d(N, N, 3, stride=2, padding=1), 1),
    "conv1d same, even": (lambda: nn.Conv1d(N, N, 2, padding="same", dilation=3), 1),
    "conv2d grouped": (lambda: nn.Conv2d(N, 6, 3, groups=2, padding="valid"), 2),
    "conv2d reflect": (lambda: nn.Conv2d(N, N, 3, padding=1, padding_mode="reflect"), 2),
    "conv2d same": (lambda: nn.Conv2d(N, N, (2, 3), padding="same", bias=False), 2),
    "conv3d circular": (lambda: nn.Conv3d(N, 2, 2, padding=1, padding_mode="circular"), 3),
    "transposed 1d": (lambda: nn.ConvTranspose1d(N, 3, 3, 2, 1, 1), 1),
    "transposed 2d grouped": (lambda: nn.ConvTranspose2d(N, 6, 2, groups=2, dilation=2), 2),
    "transposed 3d": (lambda: nn.ConvTranspose3d(N, N, 2), 3),
    "layer norm": (lambda: nn.LayerNorm((N, N)), 1),
    "rms norm": (lambda: nn.RMSNorm(N), 1),
    "group norm": (lambda: nn.GroupNorm(2, N), 2),
    "instance norm": (lambda: nn.InstanceNorm2d(N, affine=True, track_running_stats=True), 2),
    "batch norm in eval": (lambda: nn.BatchNorm2d(N).eval(), 2),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Conv1d(N, N, 2)), 1),
    "spectral norm": (lambda: parametrizations.spectral_norm(nn.Linear(N, N)).eval(), 1),
    "lstm cell": (lambda: nn.LSTMCell(N, N), 0),
    "gru cell": (lambda: nn.GRUCell(N, N), 0),
}
