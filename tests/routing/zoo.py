"""Small instances of real architectures. Batch size equals sequence length in most.

A builder returns a model, a function from it to per-example losses, and options for `gw.route`.
"""

import pytest
import torch
from torch import nn

from tests.routing.reference import score

B = 4
ZOO = {}
LENGTHS = {}  # of the few whose sequences are longer than B


def _shaken(model):
    """Move parameters off their initial zeros and ones, which would hide mistakes."""
    with torch.no_grad():
        for p in model.parameters():
            p.add_(torch.randn_like(p), alpha=0.05)
    return model


def _padding():
    return (torch.arange(B) < torch.tensor([4, 2, 3, 4])[:, None]).long()


TINY = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 4}
SEQ2SEQ = {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 4, "vocab_size": 40}


def hf(kind, auto="CausalLM", base=TINY, **config):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **{**base, **config})
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config)
    return _shaken(model.to(torch.get_default_dtype()).train())


def text(name, kind, auto="CausalLM", base=TINY, wrap=lambda model: model, rtol=1e-9, **config):
    def build():
        model = wrap(hf(kind, auto, base, **config))
        inputs = {"input_ids": torch.randint(3, 40, (B, B)), "attention_mask": _padding()}
        if auto == "Seq2SeqLM":
            inputs["labels"] = torch.randint(3, 40, (B, B))
        return model, lambda m: score(m(**inputs).logits), {"rtol": rtol}

    ZOO[f"transformers {name}"] = build


def _lora(model):
    import peft

    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj", "embed_tokens"], lora_dropout=0.1
    )
    return _shaken(peft.get_peft_model(model, config))


SINGLE = {"wrap": nn.Module.float, "rtol": 1e-4}  # grouped products have no float64 kernel
INSIDE = {"rtol": 1e-5}  # the model casts some parameters to float32
MOE = {**GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2}
text("GPT-2", "gpt2")
text("GPT-2, eager attention", "gpt2", attn_implementation="eager")
text("Llama", "llama", **GROUPED)
text("Llama with PEFT LoRA", "llama", wrap=_lora, **GROUPED)
text("BERT", "bert", "MaskedLM")
text("BERT classifier", "bert", "SequenceClassification")
text("T5", "t5", "Seq2SeqLM", T5, decoder_start_token_id=0)
text("Mixtral", "mixtral", **SINGLE, **MOE)
text("Mixtral, expert loop", "mixtral", experts_implementation="eager", **MOE)
text("Mixtral, batched experts", "mixtral", experts_implementation="batched_mm", **MOE)
text(
    "Switch Transformers",
    "switch_transformers",
    "Seq2SeqLM",
    T5,
    **INSIDE,
    num_experts=2,
    num_decoder_layers=2,
    num_sparse_encoder_layers=1,
    num_sparse_decoder_layers=1,
    decoder_start_token_id=0,
)
text("Gemma 2", "gemma2", **INSIDE, **GROUPED)
text("Qwen3", "qwen3", **GROUPED)
text(
    "Qwen2-MoE",
    "qwen2_moe",
    **SINGLE,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=16,
    shared_expert_intermediate_size=16,
    **GROUPED,
)
text("Phi-3", "phi3")
text("GPT-NeoX", "gpt_neox", hidden_size=32)
text("GPT-J", "gptj", rotary_dim=2)
text("OPT", "opt", ffn_dim=32, word_embed_proj_dim=16)
text("BLOOM", "bloom")
text("Falcon", "falcon")
text("Mamba", "mamba", **INSIDE, state_size=4)
text("Llama classifier", "llama", "SequenceClassification", **GROUPED)
text("RoBERTa", "roberta", "MaskedLM")
text("DeBERTa-v2", "deberta-v2", "MaskedLM", relative_attention=True, pos_att_type=["c2p", "p2c"])
text("ModernBERT", "modernbert", "MaskedLM", cls_token_id=1, sep_token_id=2)
text("ALBERT", "albert", "MaskedLM", embedding_size=8)
text("BART", "bart", "Seq2SeqLM", decoder_attention_heads=4, **SEQ2SEQ)


def _windowed(name, kind, auto, **config):
    """Twelve tokens make several overlapping windows. The first token attends to all."""

    def build():
        model = hf(kind, auto, attention_window=4, **config)
        ids = torch.randint(3, 40, (B, 12))
        inputs = {"input_ids": ids, "attention_mask": _padding().repeat_interleave(3, 1)}
        inputs["global_attention_mask"] = (torch.arange(12) == 0).long().expand(B, 12)
        inputs |= {"decoder_input_ids": ids[:, :B].clone()} if auto == "Seq2SeqLM" else {}
        return model, lambda m: score(m(**inputs).logits), INSIDE

    ZOO[f"transformers {name}"], LENGTHS[f"transformers {name}"] = build, 12


_windowed("Longformer", "longformer", "MaskedLM")
_windowed("LED", "led", "Seq2SeqLM", decoder_attention_heads=4, **SEQ2SEQ)


def _whisper():
    base = {"vocab_size": 40, "d_model": 16, "num_mel_bins": 4, "max_source_positions": 4}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    model = hf("whisper", "SpeechSeq2Seq", base, **ids, **heads, **SEQ2SEQ)
    sound, words = torch.randn(B, 4, 8), torch.randint(3, 40, (B, B))
    return model, lambda m: score(m(sound, decoder_input_ids=words).logits), {}


ZOO["transformers Whisper"] = _whisper


def image(name, make, size=32):
    def build():
        model, x = _shaken(make()), torch.randn(B, 3, size, size)
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.eval()
        return model, lambda m: score(m(x)), {}

    ZOO[name] = build


def timm(name, model, pixels=32, **options):
    def make():
        return pytest.importorskip("timm").create_model(model, num_classes=5, **options)

    image(f"timm {name}", make, pixels)


def _resnet18():
    model = pytest.importorskip("torchvision").models.resnet18()
    model.layer3 = model.layer4 = nn.Identity()  # they are like `layer2`, but 20 times as large
    model.fc = nn.Linear(128, 5)
    return model


image("torchvision ResNet-18", _resnet18)
timm("ViT", "vit_tiny_patch16_224", img_size=32, embed_dim=24, depth=2, drop_path_rate=0.2)
timm(
    "Swin",
    "swin_tiny_patch4_window7_224",
    img_size=32,
    window_size=4,
    embed_dim=12,
    depths=(2, 2),
    num_heads=(2, 4),
)
timm(
    "Swin V2",
    "swinv2_tiny_window8_256",
    img_size=32,
    window_size=4,
    embed_dim=12,
    depths=(2, 2),
    num_heads=(2, 4),
)
timm("ResNet", "test_resnet")
timm("ConvNeXt V2", "convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16))
timm("EfficientNet", "test_efficientnet")
timm("NFNet", "test_nfnet")


def _mixer():
    return pytest.importorskip("timm").models.MlpMixer(
        5, 32, patch_size=16, num_blocks=2, embed_dim=16
    )


image("timm MLP-Mixer", _mixer)
timm("BEiT", "beit_base_patch16_224", img_size=32, embed_dim=24, depth=2)
timm("EVA-02", "eva02_tiny_patch14_224", 28, img_size=28, embed_dim=24, depth=2)
timm("XCiT", "xcit_nano_12_p16_224", embed_dim=16, depth=2)


def _attention_masks():
    return torch.ones(B, B, dtype=torch.bool).triu(1), _padding() == 0


def _transformer(batch_first):
    def build():
        model = _shaken(nn.Transformer(8, 2, 1, 2, 16, batch_first=batch_first))
        source, target = torch.randn(B, B, 8), torch.randn(B, B, 8)
        causal, padding = _attention_masks()
        masks = {"tgt_mask": causal, "tgt_is_causal": False, "src_key_padding_mask": padding}
        masks |= {"tgt_key_padding_mask": padding, "memory_key_padding_mask": padding}
        dim = 0 if batch_first else 1
        return (
            model,
            lambda m: score(m(source, target, **masks).movedim(dim, 0)),
            {"batch_dim": dim},
        )

    return build


def _attention(batch_first, **options):
    def build():
        model = _shaken(nn.MultiheadAttention(8, 2, 0.1, batch_first=batch_first, **options))
        query = torch.randn(B, B, 8)
        key = torch.randn(B, B, 6) if options else query
        causal, padding = _attention_masks()
        dim = 0 if batch_first else 1

        def losses(m):
            out, weights = m(query, key, key, key_padding_mask=padding, attn_mask=causal)
            return score(out.movedim(dim, 0)) + score(weights)

        return model, losses, {"batch_dim": dim}

    return build


class Packing(nn.Module):
    """Packs and unpacks inside the forward, with a layer on either side."""

    def __init__(self, rnn):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(9, 4), rnn, nn.Linear(8, 3)

    def forward(self, ids, lengths):
        pack = nn.utils.rnn.pack_padded_sequence
        out, _ = self.rnn(pack(self.embed(ids), lengths, batch_first=True, enforce_sorted=False))
        return self.head(nn.utils.rnn.pad_packed_sequence(out, batch_first=True)[0])


def _recurrent(kind, layout):
    def build():
        rnn = kind(
            4, 4, B // 2, bidirectional=True, dropout=0.3, batch_first=layout == "batch first"
        )
        x, state, lengths = torch.randn(B, B, 4), torch.randn(B, B, 4), torch.tensor([2, 4, 1, 3])
        if layout == "packed inside":
            ids = torch.randint(9, (B, B))
            return Packing(rnn), lambda m: score(m(ids, lengths)), {}
        if layout == "packed":
            x = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        dim = 0 if layout == "batch first" else 1

        def losses(m):
            out, last = m(x, (state, state.cos()) if kind is nn.LSTM else state)
            out = nn.utils.rnn.pad_packed_sequence(out)[0] if layout == "packed" else out
            last = last[0] + last[1] if kind is nn.LSTM else last
            return score(out.movedim(dim, 0)) + score(last.transpose(0, 1))

        return rnn, losses, {"batch_dim": dim}

    return build


for first, label in ((True, "batch first"), (False, "time-major")):
    ZOO[f"nn.Transformer, {label}"] = _transformer(first)
    ZOO[f"nn.MultiheadAttention, {label}"] = _attention(first)
ZOO["nn.MultiheadAttention, own keys and key bias"] = _attention(
    False, kdim=6, vdim=6, add_bias_kv=True
)
for rnn_kind in (nn.LSTM, nn.GRU):
    for label in ("batch first", "time-major", "packed", "packed inside"):
        ZOO[f"nn.{rnn_kind.__name__}, {label}"] = _recurrent(rnn_kind, label)
