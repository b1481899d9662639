#!/usr/bin/env python3
"""The speed yardstick: episodic test-time adaptation as a careful researcher would write it.

Plain eager PyTorch in float32, nothing tuned and nothing slowed on purpose. It does the work of
`tta-bench run` for one method and one backbone (docs: docs/methods.md) and prints the seconds
per image after one warm-up image. The head is untrained, so its counts mean nothing.

    plain_tta.py sbu-mini/test --backbone resnet50 --method tica --images 2
    plain_tta.py camvid-dusk/test --classes 11 --size 360x480
"""

import argparse
import copy
import json
import math
import random
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

BACKBONES = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "swin_tiny": "swin_tiny_patch4_window7_224.ms_in1k",
    "hrnet18": "hrnet_w18.ms_aug_in1k",
}

type Size = int | tuple[int, int]  # a side, or a height and a width


def resize_maps(x: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(x, size=size, mode="bilinear", align_corners=False)


class Detector(nn.Module):
    """A timm encoder under SegFormer's decoder."""

    def __init__(self, backbone: str, size: Size, width: int = 256, pretrained: bool = True, classes: int = 2) -> None:
        super().__init__()
        self.is_swin = backbone == "swin_tiny"
        options = {
            "swin_tiny": {"img_size": size, "strict_img_size": False, "out_indices": (0, 1, 2, 3)},
            "hrnet18": {"feature_location": "", "out_indices": (1, 2, 3, 4)},
        }.get(backbone, {"out_indices": (1, 2, 3, 4)})
        self.encoder = timm.create_model(BACKBONES[backbone], pretrained=pretrained, features_only=True, **options)
        self.project = nn.ModuleList(nn.Conv2d(c, width, 1) for c in self.encoder.feature_info.channels())
        self.fuse = nn.Sequential(nn.Conv2d(4 * width, width, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
        self.classify = nn.Conv2d(width, 1 if classes == 2 else classes, 1)
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        features = self.encoder((images - self.mean) / self.std)
        if self.is_swin:
            features = [f.permute(0, 3, 1, 2) for f in features]
        grid = features[0].shape[2:]
        levels = [resize_maps(layer(f), grid) for layer, f in zip(self.project, features, strict=True)]
        return resize_maps(self.classify(self.fuse(torch.cat(levels, 1))), images.shape[2:])


def compute_entropy(logits: Tensor) -> Tensor:
    if logits.shape[1] > 1:
        return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)
    return F.softplus(logits) - logits * logits.sigmoid()


def draw_views(image: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Flipped, enlarged and cropped views, and the grids that map them back onto the image."""
    forward, back = [], []
    for _ in range(count):
        sx, sy = (1 / random.uniform(1.05, 1.2) for _ in range(2))
        tx, ty = random.uniform(sx - 1, 1 - sx), random.uniform(sy - 1, 1 - sy)
        sx *= random.choice((-1, 1))
        forward.append([[sx, 0, tx], [0, sy, ty]])
        back.append([[1 / sx, 0, -tx / sx], [0, 1 / sy, -ty / sy]])
    shape = [count, *image.shape[1:]]
    grids = [F.affine_grid(image.new_tensor(m), shape, align_corners=False) for m in (forward, back)]
    return F.grid_sample(image.expand(shape), grids[0], padding_mode="border", align_corners=False), grids[1]


def compute_tica_loss(model: Detector, image: Tensor, fg: float = 0.5, bg: float = 1.0) -> Tensor:
    logits, seen = [], []
    for _ in range(2):
        views, back = draw_views(image, 4)
        logits.append(F.grid_sample(model(views), back, padding_mode="border", align_corners=False))
        seen.append(back.abs().amax(-1).unsqueeze(1) <= 1)
    a, b = logits
    if a.shape[1] > 1:
        kl = (b.softmax(1) * (b.log_softmax(1) - a.log_softmax(1))).sum(1, keepdim=True)
        first, second = a.max(1, keepdim=True).indices, b.max(1, keepdim=True).indices
        weight = torch.where(first > 0, fg, bg) * ((first == second) & seen[0] & seen[1])
    else:
        kl = b.sigmoid() * (b - a) + F.softplus(a) - F.softplus(b)
        weight = (fg * ((a > 0) & (b > 0)) + bg * ((a < 0) & (b < 0))) * (seen[0] & seen[1])
    return (weight * kl).sum() / 2


def compute_tent_loss(model: Detector, image: Tensor) -> Tensor:
    return compute_entropy(model(image)).mean()


def compute_eta_loss(model: Detector, image: Tensor, fraction: float = 0.4) -> Tensor:
    logits = model(image)
    pixels, margin = compute_entropy(logits), fraction * math.log(max(2, logits.shape[1]))
    selected = pixels < margin
    return (pixels * torch.exp(margin - pixels.detach()) * selected).sum() / selected.sum().clamp(min=1)


def blend_statistics(layer: nn.BatchNorm2d, inputs: tuple[Tensor], prior: int = 16) -> None:
    variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
    layer.running_mean.lerp_(mean, 1 / (prior + 1))
    layer.running_var.lerp_(variance, 1 / (prior + 1))


def configure_model(model: Detector, method: str) -> list[nn.Parameter]:
    """Sets the model up for a method and returns the parameters that it trains."""
    model.eval().requires_grad_(False)
    if method == "tica":
        model.encoder.requires_grad_(True)
    for layer in model.modules():
        if method in ("tent", "eta") and isinstance(layer, (nn.BatchNorm2d, nn.LayerNorm)):
            layer.requires_grad_(True)
            if isinstance(layer, nn.BatchNorm2d):
                layer.running_mean = layer.running_var = None
        if method == "bn" and isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_pre_hook(blend_statistics)
    return [p for p in model.parameters() if p.requires_grad]


@torch.no_grad()
def count_confusion(model: Detector, image: Tensor, mask: Tensor) -> list[int]:
    return count_logit_confusion(model.eval()(image), mask)


def count_logit_confusion(logits: Tensor, mask: Tensor) -> list[int]:
    if (classes := logits.shape[1]) > 1:
        predicted, scored = resize_maps(logits, mask.shape)[0].max(0).indices, mask < classes
        return torch.bincount(classes * mask[scored].long() + predicted[scored], minlength=classes**2).tolist()
    shadow = resize_maps(logits, mask.shape)[0, 0] > 0
    return torch.bincount((2 * mask + shadow).flatten(), minlength=4).tolist()


def convert_image(image: Image.Image, size: Size, device: str) -> Tensor:
    height, width = (size, size) if isinstance(size, int) else size
    pixels = torch.from_numpy(np.array(image.resize((width, height), Image.Resampling.BILINEAR)))
    return (pixels.to(device).permute(2, 0, 1)[None] / 255).contiguous()


def load_sample(path: Path, size: Size, device: str, classes: int = 2) -> tuple[Tensor, Tensor]:
    image = convert_image(Image.open(path).convert("RGB"), size, device)
    mask = Image.open(path.parents[1] / "masks" / f"{path.stem}.png")
    return image, torch.from_numpy(np.array(mask.convert("L")) > 127 if classes == 2 else np.array(mask)).to(device)


def parse_size(text: str) -> Size:
    height, _, width = text.partition("x")
    return (int(height), int(width)) if width else int(height)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="holds images/ and masks/")
    parser.add_argument("--backbone", choices=BACKBONES, default="resnet18")
    parser.add_argument("--method", choices=["source", "bn", "tent", "eta", "tica"], default="tica")
    parser.add_argument("--size", type=parse_size, default=400, help="or HEIGHTxWIDTH; hrnet18 needs multiples of 32")
    parser.add_argument("--classes", type=int, default=2, help="with more, masks hold indices; larger ones are ignored")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--images", type=int, default=4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--random-weights", action="store_true", help="for a machine with no network")
    args = parser.parse_args()

    model = Detector(args.backbone, args.size, pretrained=not args.random_weights, classes=args.classes).to(args.device)
    trained = configure_model(model, args.method)
    source = copy.deepcopy(model.state_dict())
    loss = {"tent": compute_tent_loss, "eta": compute_eta_loss, "tica": compute_tica_loss}.get(args.method)
    paths = sorted((args.directory / "images").iterdir())[: args.images]
    seconds = []
    for path in [paths[0], *paths]:
        start = time.perf_counter()
        image, mask = load_sample(path, args.size, args.device, args.classes)
        if args.method != "source":
            model.load_state_dict(source)
        if loss is None:
            count_confusion(model, image, mask)
        else:
            optimizer = torch.optim.Adam(trained, lr=1e-5 if args.method == "tica" else 1e-3)
            for _ in range(args.epochs):
                model.train(args.method == "tica")
                optimizer.zero_grad()
                loss(model, image).backward()
                optimizer.step()
                count_confusion(model, image, mask)
        seconds.append(time.perf_counter() - start)
    print(json.dumps({**vars(args), "directory": str(args.directory), "seconds_per_image": np.mean(seconds[1:])}))


if __name__ == "__main__":
    main()
