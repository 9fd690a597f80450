"""Show what a pretrained ResNet-18 and a vision transformer look at, with both left as they are.

On the ResNet: guided backpropagation (Springenberg et al. 2015, arXiv:1412.6806) and Grad-CAM
(Selvaraju et al. 2017, arXiv:1610.02391), each checked against Captum's. On the transformer:
attention times its gradient (Chefer et al. 2021, arXiv:2103.15679), checked against plain autograd.
The default photo is the U.S. Navy's public-domain portrait of Grace Hopper, which ships with
matplotlib.
"""

import argparse
import copy
import warnings
from pathlib import Path

import timm
import torch
from captum.attr import GuidedBackprop, LayerGradCam
from matplotlib import cbook
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn
from transformers import ViTForImageClassification

import gradwire as gw

MODEL, LAYER = "hf_hub:timm/resnet18.a1_in1k", "layer4"
TRANSFORMER = "google/vit-base-patch16-224"
METHODS = (
    ("guided backprop", "Captum"),
    ("Grad-CAM", "Captum"),
    ("attention x gradient", "autograd"),
)


def guided_backprop(model: nn.Module, image: Tensor, target: int) -> Tensor:
    """The score's gradient at the image, with each ReLU passing back only positive gradients."""
    image = image.clone().requires_grad_()
    with gw.rewrite(model, nn.ReLU, inputs=gw.rules.clamp(min=0)):
        model(image)[0, target].backward()
    return image.grad


def grad_cam(model: nn.Module, image: Tensor, target: int) -> Tensor:
    """A layer's channels, summed with the mean of each one's gradient as its weight."""
    with gw.capture(model, LAYER) as seen:
        model(image)[0, target].backward()
    weights = seen[LAYER].grad_output.mean((2, 3), keepdim=True)
    return (weights * seen[LAYER].output.detach()).sum(1, keepdim=True).relu()


def attention_times_gradient(model: nn.Module, image: Tensor, target: int) -> Tensor:
    """Each patch's relevance, from attention that the model computes in a fused kernel."""
    with gw.capture(model, gw.op(torch.softmax)) as seen:
        model(image).logits[0, target].backward()
    return roll_out([call.output.detach() * call.grad_output for call in seen.calls(":softmax")])


def roll_out(layers: list[Tensor]) -> Tensor:
    """Follow the class token back to the patches, through each layer's `(1, heads, T, T)` map."""
    relevance = torch.eye(layers[0].size(-1))
    for layer in layers:
        relevance = relevance + layer[0].relu().mean(0) @ relevance
    return relevance[0, 1:].view(1, 1, 14, 14)


def by_autograd(model: nn.Module, image: Tensor, target: int) -> Tensor:
    """The same map, with the attention that transformers can return instead of the fused one."""
    model.set_attn_implementation("eager")
    output = model(image.clone().requires_grad_(), output_attentions=True)
    model.set_attn_implementation("sdpa")
    grads = torch.autograd.grad(output.logits[0, target], output.attentions)
    return roll_out([a.detach() * grad for a, grad in zip(output.attentions, grads, strict=True)])


def by_captum(model: nn.Module, image: Tensor, target: int) -> tuple[Tensor, Tensor]:
    twin = copy.deepcopy(model)
    for module in gw.select(twin, nn.ReLU).values():
        module.inplace = False
    image = image.clone().requires_grad_()
    with warnings.catch_warnings(action="ignore"):  # that it sets hooks
        guided = GuidedBackprop(twin).attribute(image, target)
    cam = LayerGradCam(twin, twin.get_submodule(LAYER))
    return guided, cam.attribute(image, target, relu_attributions=True).detach()


def draw(photo: Tensor, maps: dict[str, tuple[Tensor, ...]], path: Path) -> None:
    def as_picture(gradient: Tensor) -> Tensor:
        return (0.5 + 0.12 * gradient[0] / gradient.std()).clamp(0, 1).permute(1, 2, 0)

    def overlay(axes: Axes, coarse: Tensor) -> Tensor:
        fine = nn.functional.interpolate(coarse, photo.shape[:2], mode="bilinear")
        axes.imshow(photo)
        axes.imshow(fine[0, 0], cmap="inferno", alpha=0.55)
        return fine

    figure = Figure(figsize=(8.4, 2.15 * len(maps)), layout="constrained")
    rows = figure.subplots(len(maps), 4, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for panels, (name, (guided, cam, attention)) in zip(rows, maps.items(), strict=True):
        panels[0].set_ylabel(name)
        panels[1].imshow(as_picture(guided))
        panels[2].imshow(as_picture(guided * overlay(panels[0], cam)))
        overlay(panels[3], attention)
    titles = (
        "Grad-CAM",
        "guided backprop",
        "their product",
        "ViT: attention \N{MULTIPLICATION SIGN} gradient",
    )
    for axes, title in zip(rows[0], titles, strict=True):
        axes.set_title(title, fontsize=11)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", default=cbook.get_sample_data("grace_hopper.jpg", False))
    parser.add_argument("--classes", type=int, nargs="+", help="by default the likeliest two")
    parser.add_argument("--out", type=Path, default=Path("outputs/saliency.png"))
    options = parser.parse_args()

    print(f"Loading {MODEL}")
    model = timm.create_model(MODEL, pretrained=True).eval().requires_grad_(False)
    config = timm.data.resolve_model_data_config(model)
    image = timm.data.create_transform(**config)(Image.open(options.photo).convert("RGB"))[None]
    chances, names = model(image)[0].softmax(0), timm.data.ImageNetInfo()

    photo = image[0].permute(1, 2, 0) * torch.tensor(config["std"]) + torch.tensor(config["mean"])

    print(f"Loading {TRANSFORMER}")
    vit = ViTForImageClassification.from_pretrained(TRANSFORMER).requires_grad_(False)
    vit_image = photo.permute(2, 0, 1)[None] * 2 - 1  # the same crop, in the range that it expects

    maps = {}
    for target in options.classes or chances.topk(2).indices.tolist():
        name = f"{names.index_to_description(target).split(',')[0]} ({chances[target]:.0%})"
        maps[name] = (
            guided_backprop(model, image, target),
            grad_cam(model, image, target),
            attention_times_gradient(vit, vit_image, target),
        )
        print(name)
        references = *by_captum(model, image, target), by_autograd(vit, vit_image, target)
        for (method, source), ours, theirs in zip(METHODS, maps[name], references, strict=True):
            top, gap = ours.abs().max(), (ours - theirs).abs().max()
            print(f"  {method:<21} largest value {top:.3f}, off {source} by {gap:.1e}")

    draw(photo.clamp(0, 1), maps, options.out)
    print(f"Saved {options.out}")


if __name__ == "__main__":
    main()
