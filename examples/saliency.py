"""Show what a pretrained ResNet-18 looks at, with its in-place ReLUs left as they are.

Guided backpropagation (Springenberg et al. 2015, arXiv:1412.6806) and Grad-CAM (Selvaraju et al.
2017, arXiv:1610.02391), each checked against Captum's. The default photo is the U.S. Navy's
public-domain portrait of Grace Hopper, which ships with matplotlib.
"""

import argparse
import copy
import warnings
from pathlib import Path

import timm
import torch
from captum.attr import GuidedBackprop, LayerGradCam
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn

import gradwire as gw

MODEL, LAYER = "hf_hub:timm/resnet18.a1_in1k", "layer4"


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


def by_captum(model: nn.Module, image: Tensor, target: int) -> tuple[Tensor, Tensor]:
    twin = copy.deepcopy(model)
    for module in gw.select(twin, nn.ReLU).values():
        module.inplace = False
    image = image.clone().requires_grad_()
    with warnings.catch_warnings(action="ignore"):  # that it sets hooks
        guided = GuidedBackprop(twin).attribute(image, target)
    cam = LayerGradCam(twin, twin.get_submodule(LAYER))
    return guided, cam.attribute(image, target, relu_attributions=True).detach()


def draw(photo: Tensor, maps: dict[str, tuple[Tensor, Tensor]], path: Path) -> None:
    def as_picture(gradient: Tensor) -> Tensor:
        return (0.5 + 0.12 * gradient[0] / gradient.std()).clamp(0, 1).permute(1, 2, 0)

    figure = Figure(figsize=(6.4, 2.15 * len(maps)), layout="constrained")
    rows = figure.subplots(len(maps), 3, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for panels, (name, (guided, cam)) in zip(rows, maps.items(), strict=True):
        cam = nn.functional.interpolate(cam, photo.shape[:2], mode="bilinear")
        panels[0].imshow(photo)
        panels[0].imshow(cam[0, 0], cmap="inferno", alpha=0.55)
        panels[0].set_ylabel(name)
        panels[1].imshow(as_picture(guided))
        panels[2].imshow(as_picture(guided * cam))
    for axes, title in zip(rows[0], ("Grad-CAM", "guided backprop", "their product"), strict=True):
        axes.set_title(title)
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

    maps = {}
    for target in options.classes or chances.topk(2).indices.tolist():
        name = f"{names.index_to_description(target).split(',')[0]} ({chances[target]:.0%})"
        maps[name] = guided_backprop(model, image, target), grad_cam(model, image, target)
        print(name)
        methods, references = ("guided backprop", "Grad-CAM"), by_captum(model, image, target)
        for method, ours, theirs in zip(methods, maps[name], references, strict=True):
            gap = (ours - theirs).abs().max()
            print(f"  {method:<16} largest value {ours.abs().max():.3f}, off Captum by {gap:.1e}")

    photo = image[0].permute(1, 2, 0) * torch.tensor(config["std"]) + torch.tensor(config["mean"])
    draw(photo.clamp(0, 1), maps, options.out)
    print(f"Saved {options.out}")


if __name__ == "__main__":
    main()
