"""Find the parameters of an architecture that refuse weights for each token."""

import re

import torch

import gradwire as gw
from tests.routing.reference import (
    assert_same,
    gradients,
    plain_gradients,
    some_weights,
)
from tests.routing.zoo import LENGTHS, ZOO, B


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
