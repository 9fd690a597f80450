"""Three small classifiers, and a training loop in which a fault can be planted."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.watching.reference import Net, found


def perceptron(activation=nn.ReLU):
    layers = [nn.Linear(16, 32), activation(), nn.Linear(32, 32), activation()]
    return nn.Sequential(nn.Flatten(), *layers), 32


def convolutional(activation=nn.ReLU):
    first = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), activation()]
    second = [nn.Conv2d(8, 8, 3), activation(), nn.Flatten()]
    return nn.Sequential(nn.Unflatten(1, (1, 4)), *first, *second), 32


def transformer(activation=nn.GELU):
    block = nn.TransformerEncoderLayer(16, 2, 32, 0.0, activation(), batch_first=True)
    return nn.Sequential(nn.Linear(4, 16), block, nn.Flatten()), 64


BODIES = [perceptron, convolutional, transformer]


def classifier(body, *options):
    """`body`, then a `head` of four classes."""
    torch.manual_seed(0)
    body, width = body(*options)
    return Net(lambda s, x: s.head(s.body(x)), body=body, head=nn.Linear(width, 4))


def batch_loss(model):
    x = torch.randn(16, 4, 4)
    return F.cross_entropy(model(x).float(), x[:, 0].argmax(1))


def run(model, optimizer, steps=32, loss=batch_loss, accumulate=1, step=True, zero=True, then=None):
    for at in range(1, steps + 1):
        loss(model).backward()
        if at % accumulate == 0:
            if step:
                optimizer.step()
            if zero:
                optimizer.zero_grad(set_to_none=zero is True)
            if then:
                then()


def kinds(report):
    return [kind for kind, _ in found(report)]
