"""Count what a training step asks of the simulated device."""

import contextlib
import gc

import torch

import gradwire as gw
from tests import simulated_device
from tests.routing import zoo

FEATURES = ("plain", "route", "isolate", "hold_idle", "freeze", "watch", "per_example")


def count_step(feature, layers, kind="llama", flags_device="cpu"):
    """Return the launches, waits and uploads of a third step, on a padded batch."""
    gc.collect()  # an earlier model's hold would look at this optimizer too
    # Off CUDA, PyTorch's own `grouped_mm` waits in each call.
    experts = {**zoo.MOE, "experts_implementation": "batched_mm"}
    device, options = simulated_device.NAME, experts if kind == "mixtral" else zoo.GROUPED
    with torch.device("cpu"):
        model = zoo.hf(kind, **options, num_hidden_layers=layers).to(device)
        ids = torch.randint(3, 40, (8, 6)).to(device)
        mask = (torch.arange(6) < torch.arange(8)[:, None] + 3).to(device)
        flags = (torch.arange(8) % 2 == 0).to(flags_device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, foreach=False)
    region, others = gw.out_features("**.q_proj", slice(4)), ~flags
    block = contextlib.nullcontext
    if feature in ("route", "isolate", "hold_idle"):
        split = gw.isolate(model, region, hold_idle=feature == "hold_idle")

        def block():
            return split.batch(forget=flags, retain=others if feature == "isolate" else None)

    elif feature == "per_example":
        block = gw.per_example(model).batch
    elif feature != "plain":
        gw.watch(model) if feature == "watch" else gw.freeze(model, region)
    for _ in range(3):
        simulated_device.traffic.clear()
        with block():
            loss = model(ids, attention_mask=mask, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return simulated_device.traffic.copy()
