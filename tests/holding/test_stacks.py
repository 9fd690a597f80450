"""Holds inside real training stacks, against the same stack with the hold written by hand."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.holding import support as s
from tests.support import DEVICE


def fit(model, forward, by_hand=None, dtype=None, fused=False):
    """Train with accumulation, loss scaling and clipping. The second step overflows."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.3, fused=fused)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=64.0)
    for step in range(4):
        optimizer.zero_grad()
        for part in range(2):
            with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
                loss = forward(s.batch(2 * step + part).requires_grad_()).float().square().mean()
            scaler.scale(loss * (torch.inf if step == 1 else 1)).backward()
        if by_hand:
            s.mask_by_hand(model)
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()
        if by_hand:
            s.put_by_hand(model, by_hand)


def compiled(backend):
    def wrap(model):
        forward = torch.compile(model, backend=backend, fullgraph=True)
        forward(s.batch().requires_grad_()).sum().backward()
        return forward

    return wrap


STACKS = {
    "bf16": (lambda model: model, {"dtype": torch.bfloat16}),
    "fp16": (lambda model: model, {"dtype": torch.float16}),
    "fp16, fused": (lambda model: model, {"dtype": torch.float16, "fused": True}),
    "checkpoint": (lambda model: lambda x: checkpoint(model, x, use_reentrant=False), {}),
    "reentrant": (lambda model: lambda x: checkpoint(model, x, use_reentrant=True), {}),
}
COMPILED = {
    "aot_eager, bf16": (compiled("aot_eager"), {"dtype": torch.bfloat16}),
    "inductor": (compiled("inductor"), {}),
}
STACKS |= COMPILED


@pytest.mark.parametrize(("hold", "early"), [(gw.freeze, True), (gw.prune, False)])
@pytest.mark.parametrize(
    "stack", [pytest.param(name, marks=[pytest.mark.slow] * (name in COMPILED)) for name in STACKS]
)
def test_stack(stack, hold, early):
    torch.compiler.reset()
    wrap, options = STACKS[stack]
    model, reference = s.mlp(), s.mlp()
    expected = s.values(model) if hold is gw.freeze else s.zeros(model)
    handle = hold(model, s.region()) if early else None
    forward = wrap(model)
    with handle or hold(model, s.region()):
        fit(model, forward, **options)
    s.put_by_hand(reference, expected)
    fit(reference, wrap(reference), expected, **options)
    s.assert_same(model, s.values(reference))
    assert not torch.equal(model[0].bias[2:], s.mlp()[0].bias[2:])


@pytest.mark.slow
def test_one_compilation_however_the_mask_changes():
    torch.compiler.reset()
    graphs, model = [], s.mlp()
    forward = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    forward(s.batch())
    with gw.ablate(forward, "0.bias") as hold:
        for row in range(3):
            hold.update(gw.out_features("2", row))
            assert (forward(s.batch()) == 0).all(0).nonzero().item() == row
    assert forward(s.batch()).all() and len(graphs) == 1


@pytest.mark.slow
def test_a_compiled_step_with_its_backward_and_optimizer():
    torch.compiler.reset()
    model, reference = s.mlp(), s.mlp()
    start, optimizer, plain = s.values(model), s.adamw(model), s.adamw(reference)

    @torch.compile(backend="aot_eager")
    def step(x):
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()

    with gw.freeze(model, s.region()):
        for seed in range(3):
            step(s.batch(seed))
            plain.zero_grad()
            s.loss_of(reference, seed).backward()
            s.mask_by_hand(reference)
            plain.step()
            s.put_by_hand(reference, start)
    s.assert_held(model, start)
    torch.testing.assert_close(s.values(model), s.values(reference))


def test_ablating_inside_autocast_drops_its_cached_weights():
    model = s.mlp()
    with torch.autocast(DEVICE, torch.bfloat16):
        before = model(s.batch())
        with gw.ablate(model, "2"):
            assert not model(s.batch()).any()
        assert torch.equal(model(s.batch()), before)


@pytest.mark.slow
def test_trainer(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    config = GPT2Config(
        vocab_size=12, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config)
    start = s.values(model)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(12, (8, 5))]
    arguments = TrainingArguments(
        tmp_path,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=0.05,
        weight_decay=0.3,
        bf16=True,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    names = "transformer.wte.weight", "transformer.h.0.mlp.c_fc.weight"
    tokens, units = map(model.get_parameter, names)
    with (
        gw.freeze(model, gw.in_features("transformer.wte", slice(0, 10))),
        gw.ablate(model, gw.hidden_units("**.mlp", [0, 1])),
    ):
        for resume in (None, str(tmp_path / "checkpoint-2")):
            Trainer(model, arguments, train_dataset=rows).train(resume)
            assert torch.equal(tokens[:10], start[names[0]][:10])
            assert (tokens[10:] != start[names[0]][10:]).all()
            assert not units[:, :2].any() and units[:, 2:].all()
    assert torch.equal(units[:, :2], start[names[1]][:, :2])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize("inside", [False, True], ids=["before fit", "in training_step"])
def test_lightning(inside, tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, by_hand):
            super().__init__()
            self.net, self.by_hand, self.hold = s.mlp(), by_hand, None
            if not (by_hand or inside):
                self.hold = gw.freeze(self.net, s.region())

        def training_step(self, batch):
            if not (self.by_hand or self.hold):
                self.hold = gw.freeze(self.net, s.region())
            return self.net(batch).square().mean()

        def on_after_backward(self):
            if self.by_hand:
                s.mask_by_hand(self.net)

        def on_train_batch_end(self, *_):
            if self.by_hand:
                s.put_by_hand(self.net, s.values(s.mlp()))

        def configure_optimizers(self):
            return s.adamw(self)

    tasks = Task(by_hand=False), Task(by_hand=True)
    for task in tasks:
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            accumulate_grad_batches=1 if inside else 2,
            gradient_clip_val=0.01,
            precision="bf16-mixed",
            default_root_dir=tmp_path,
            barebones=True,
        ).fit(task, torch.utils.data.DataLoader(s.batch(size=12), batch_size=2))
    tasks[0].hold.remove()
    s.assert_held(tasks[0].net, s.values(s.mlp()))
    s.assert_same(tasks[0].net, s.values(tasks[1].net))
