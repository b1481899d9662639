"""A four-level encoder under SegFormer's decoder."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from tta_bench.models.encoders import TimmEncoder
from tta_bench.ops.resampling import add_upsampled


class SegformerDecoder(nn.Module):
    """Projection, upsampling and fusion are all linear, so each level is fused before it is upsampled."""

    def __init__(self, channels: Sequence[int], width: int = 256, logit_count: int = 1) -> None:
        super().__init__()
        self.project = nn.ModuleList(nn.Conv2d(count, width, 1) for count in channels)
        self.fuse = nn.Conv2d(len(channels) * width, width, 1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.classify = nn.Conv2d(width, logit_count, 1)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        """Map (N, C, h, w) feature levels, finest first, to (N, logit_count, h, w) logits at the finest level."""
        fuse_weights = self.fuse.weight.flatten(1).chunk(len(features), dim=1)
        levels = []
        for feature, projection, fuse_weight in zip(features, self.project, fuse_weights, strict=True):
            weight = fuse_weight @ projection.get_parameter("weight").flatten(1)
            bias = fuse_weight @ projection.get_parameter("bias")
            levels.append(F.conv2d(feature, weight[:, :, None, None], bias))
        logits: Tensor = self.classify(self.norm(add_upsampled(levels[0], levels[1:])).relu_())
        return logits


class Segformer(nn.Module):
    """A timm encoder and the SegFormer decoder."""

    def __init__(self, encoder: TimmEncoder, logit_count: int = 1) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = SegformerDecoder(encoder.channels, logit_count=logit_count)

    def forward(self, images: Tensor) -> Tensor:
        """Map (N, 3, H, W) `images` in [0, 1] to (N, logit_count, h, w) logits at the finest level's resolution."""
        logits: Tensor = self.decoder(self.encoder(images))
        return logits
