"""The built-in timm encoders under the SegFormer decoder. `tta-bench list` prints each factory's docstring."""

from dataclasses import dataclass
from typing import Any

from tta_bench.core.errors import InputError
from tta_bench.core.options import option
from tta_bench.core.registry import register_backbone
from tta_bench.core.sizes import ImageSize
from tta_bench.models.encoders import TimmEncoder
from tta_bench.models.segformer import Segformer


@dataclass(frozen=True)
class TimmOptions:
    """The options of every timm backbone."""

    tag: str = option("", "timm's tag for other pretrained weights, such as tv_in1k")
    weights: str = option("", "a local file of the encoder's pretrained weights")


def build_timm_backbone(
    name: str, size: ImageSize, pretrained: bool, options: TimmOptions, classes: int, **arguments: Any
) -> Segformer:
    """Build a `TimmEncoder`, whose arguments these are, under a SegFormer decoder with `classes` logits per pixel.

    Raises:
        InputError: The tag is unknown, the weights cannot be loaded, or the model does not have four feature levels.
    """
    name = f"{name.partition('.')[0]}.{options.tag}" if options.tag else name
    try:
        encoder = TimmEncoder(name, size, pretrained, options.weights, **arguments)
    except (AssertionError, IndexError, RuntimeError) as error:
        raise InputError(
            f"Failed to build timm's {name}. Expected a known tag and four feature levels: {error}"
        ) from error
    if len(encoder.channels) != 4:
        raise InputError(f"timm's {name} has {len(encoder.channels)} feature levels; expected 4.")
    return Segformer(encoder, classes)


@register_backbone("resnet18")
def build_resnet18(size: ImageSize, pretrained: bool, options: TimmOptions, classes: int) -> Segformer:
    """ResNet-18, small enough for a laptop."""
    return build_timm_backbone("resnet18.a1_in1k", size, pretrained, options, classes)


@register_backbone("resnet50")
def build_resnet50(size: ImageSize, pretrained: bool, options: TimmOptions, classes: int) -> Segformer:
    """ResNet-50."""
    return build_timm_backbone("resnet50.a1_in1k", size, pretrained, options, classes)


@register_backbone("resnet50_os8")
def build_resnet50_os8(size: ImageSize, pretrained: bool, options: TimmOptions, classes: int) -> Segformer:
    """ResNet-50 dilated to an output stride of 8, as the TICA authors build it."""
    return build_timm_backbone("resnet50.a1_in1k", size, pretrained, options, classes, output_stride=8)


@register_backbone("swin_tiny")
def build_swin_tiny(size: ImageSize, pretrained: bool, options: TimmOptions, classes: int) -> Segformer:
    """Swin-Tiny, trained with drop-path 0.2. Its encoder has no BatchNorm."""
    return build_timm_backbone(
        "swin_tiny_patch4_window7_224.ms_in1k", size, pretrained, options, classes, drop_path_rate=0.2
    )


@register_backbone("hrnet18")
def build_hrnet18(size: ImageSize, pretrained: bool, options: TimmOptions, classes: int) -> Segformer:
    """HRNet-W18's four raw branches."""
    return build_timm_backbone("hrnet_w18.ms_aug_in1k", size, pretrained, options, classes)


# At the decoder's learning rate, the first steps would overwrite the pretrained features.
@register_backbone("dinov2_small", recipe=lambda dataset: {"lr": 5e-4, "encoder_lr_factor": 0.04})
def build_dinov2_small(size: ImageSize, pretrained: bool, options: TimmOptions, classes: int) -> Segformer:
    """DINOv2's ViT-S/14, tapped after every third block. Its encoder has no BatchNorm."""
    name = "vit_small_patch14_dinov2.lvd142m"
    return build_timm_backbone(name, size, pretrained, options, classes, out_indices=(2, 5, 8, 11))
