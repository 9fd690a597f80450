"""A batch of images with text, in which the model puts one among the other."""

import pytest
import torch

from tests.routing import zoo
from tests.routing.reference import check, check_silence, score

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.slow]


def test_silence_in_llava():
    import transformers

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "patch_size": 4}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, num_attention_heads=2, image_size=8),
        text_config=transformers.LlamaConfig(**zoo.TINY),
        image_token_index=3,
    )
    model = transformers.LlavaForConditionalGeneration(config).double().eval()
    ids, pixels = torch.randint(4, 40, (4, 7)), torch.randn(4, 3, 8, 8)
    ids[:, 1:5] = 3

    def losses(model):
        return score(model(input_ids=ids, pixel_values=pixels).logits)

    check(model, losses, 4, rtol=1e-6)
    model.zero_grad()
    check_silence(model, losses, 4, "entries", rtol=1e-6)
