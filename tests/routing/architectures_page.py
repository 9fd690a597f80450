"""Write docs/architectures.md: `python -m tests.routing.architectures_page`."""

import re
from importlib.metadata import version
from pathlib import Path

import torch
from rich.progress import track

import gradwire as gw
from tests.routing.reference import (
    assert_same,
    check,
    check_silence,
    gradients,
    plain_gradients,
    some_weights,
)
from tests.routing.zoo import LENGTHS, ZOO, B

PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"
TEXT = """\
# Architectures

Routing has no code for any model family. These are the ones that the tests try, with {versions}.
`python -m tests.routing.architectures_page` writes this page.

Each is a small instance, most with as many examples as tokens, so that no shape gives the example
axis away. Every parameter is routed. A figure is the worst error of any parameter, relative to that
parameter's own gradient, against one plain backward per region in float64. Larger figures belong
to models that compute partly or wholly in float32. The last column says which parameters take
weights for the first input's tokens; [the others refuse them](routing-limits.md#tokens).

| model | hard weights | real weights | silence | per token |
|---|---|---|---|---|
"""


def refusing_tokens(name):
    """Return the parameters that refuse token weights. The others must take them."""
    model, losses, options = ZOO[name]()
    weights, refused = some_weights(B, True)["a"], []
    expected = plain_gradients(model, losses, weights)
    while len(refused) < len(expected):
        regions = {"tokens": gw.REST, **{key: key for key in refused}}
        given = {"tokens": gw.per_token(weights[:, None].expand(B, LENGTHS.get(name, B)))}
        torch.manual_seed(1)
        try:
            with (
                gw.route(model, regions, batch_dim=options.get("batch_dim", 0)) as router,
                router.batch(given | dict.fromkeys(refused, weights)),
            ):
                total = losses(model).sum()
        except gw.RoutingError as error:
            refused.append(re.match(r"Parameter '(.*?)', in .* weighted tokens", str(error))[1])
        else:
            total.backward()
            assert_same(gradients(model), expected, options.get("rtol", 1e-9))
            return refused
    return refused


def _tokens(name):
    if name.startswith(("timm", "torchvision")) or "Whisper" in name:
        return "no token axis"
    refused = refusing_tokens(name)
    owners = {key.rpartition(".")[0] or key for key in refused}
    owners = sorted(
        {re.sub(r"(?<=\.)\d+", "*", re.sub(r"decoder\..*", "decoder", o)) for o in owners}
    )
    shown = ", ".join(f"`{'.'.join(owner.split('.')[-2:])}`" for owner in owners)
    if len(refused) == len(list(ZOO[name]()[0].parameters())):
        return "none"
    return f"all but {shown}" if refused else "all"


def row(name):
    errors = []
    for test, *arguments in (
        (check, "whole", False),
        (check, "units", True),
        (check_silence, "entries"),
    ):
        torch.manual_seed(0)
        model, losses, options = ZOO[name]()
        model = model.eval() if test is check_silence else model
        errors.append(f"{test(model, losses, B, *arguments, **options):.0e}")
    return f"| {' | '.join([name, *errors, _tokens(name)])} |\n"


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "timm"))
    rows = [row(name) for name in track(sorted(ZOO))]
    PAGE.write_text(TEXT.format(versions=versions) + "".join(rows), encoding="utf-8")
