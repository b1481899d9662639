"""A segmentation_models.pytorch U-Net as the source model.

tta-bench run --plugin examples/unet.py --backbones unet --methods tent,eta,bn,tica
"""

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn

from tta_bench import register_backbone


@register_backbone("unet")
class UNet(nn.Module):
    """A U-Net with a ResNet-18 encoder. `classes` is the task's logit count, which is 1 for a binary task."""

    mean: Tensor
    std: Tensor

    def __init__(self, pretrained: bool, classes: int) -> None:
        super().__init__()
        unet = smp.Unet("tu-resnet18.a1_in1k", encoder_weights="imagenet" if pretrained else None, classes=classes)
        self.encoder, self.decoder, self.head = unet.encoder, unet.decoder, unet.segmentation_head
        # Buffers move with the model. torchvision's Normalize copies from the host, which a CUDA graph cannot capture.
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Map (N, 3, H, W) `images` in [0, 1] to (N, classes, H, W) logits, with no final sigmoid or softmax."""
        logits: Tensor = self.head(self.decoder(self.encoder((images - self.mean) / self.std)))
        return logits
