"""Make timm architectures accept any input size. No change here adds, removes or renames a `state_dict` key."""

from functools import partial
from typing import Any

import torch
from timm.layers import pos_embed
from timm.models import hiera, maxxvit, swin_transformer, vision_transformer
from torch import Tensor, nn
from torch.nn import functional as F

from tta_bench.ops.constants import get_constant


class CroppedUpsample(nn.Module):
    """HRNet's nearest upsampling, cropped to the finer branch's size, which stride 2 rounds up where it is odd."""

    def __init__(self, factor: int, branch_index: int, branch_shapes: list[torch.Size]) -> None:
        super().__init__()
        self.factor, self.branch_index, self.branch_shapes = factor, branch_index, branch_shapes

    def forward(self, maps: Tensor) -> Tensor:
        """Upsample (N, C, h, w) `maps` to the size of the branch."""
        shape = self.branch_shapes[self.branch_index]
        upsampled: Tensor = F.interpolate(maps, scale_factor=self.factor, mode="nearest")
        return upsampled if upsampled.shape[2:] == shape[2:] else upsampled[..., : shape[2], : shape[3]]


def _record_branch_shapes(module: Any, inputs: tuple[list[Tensor]]) -> None:
    # In place: the module shares this list with its `CroppedUpsample` layers, also after a deep copy.
    module.branch_shapes[:] = [branch.shape for branch in inputs[0]]


def _crop_hrnet_upsampling(module: Any) -> None:
    module.branch_shapes = []
    module.register_forward_pre_hook(_record_branch_shapes)
    for branch_index, paths in enumerate(module.fuse_layers if module.num_branches > 1 else ()):
        for path in paths[branch_index + 1 :]:
            path[-1] = CroppedUpsample(int(path[-1].scale_factor), branch_index, module.branch_shapes)


class CachedMaskSwinBlock(swin_transformer.SwinTransformerBlock):
    """A Swin block that builds its attention mask once per input size, instead of in every forward pass."""

    def get_attn_mask(self, x: Tensor | None = None, device: Any = None, dtype: Any = None) -> Tensor | None:
        """Return the (windows, tokens, tokens) mask for the (N, H, W, C) input `x`, or None without a shift."""
        build_mask: Any = partial(super().get_attn_mask, x, device, dtype)
        if x is None or not any(self.shift_size):
            return super().get_attn_mask(x, device, dtype)
        key = ("swin mask", self.window_size, self.shift_size, x.shape[1:3], x.dtype)
        return get_constant(key, x.device, build_mask)


def _apply_padded(forward: Any, maps: Tensor, window_size: Any, *, is_nhwc: bool) -> Tensor:
    height, width = maps.shape[1:3] if is_nhwc else maps.shape[2:]
    padding = (0, -width % window_size[1], 0, -height % window_size[0])
    output: Tensor = forward(F.pad(maps, (0, 0, *padding) if is_nhwc else padding))
    return output[:, :height, :width] if is_nhwc else output[:, :, :height, :width]


class PaddedPartitionAttentionCl(maxxvit.PartitionAttentionCl):
    """MaxViT's attention, with its input padded to a multiple of the window size as in Swin."""

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, H, W, C) to the same shape."""
        return _apply_padded(super().forward, x, self.partition_size, is_nhwc=True)


class PaddedParallelPartitionAttention(maxxvit.ParallelPartitionAttention):
    """The same for the variants that compute window and grid attention in parallel."""

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, H, W, C) to the same shape."""
        return _apply_padded(super().forward, x, self.partition_size, is_nhwc=True)


class PaddedPartitionAttention2d(maxxvit.PartitionAttention2d):
    """The same for the channels-first variants."""

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, C, H, W) to the same shape."""
        return _apply_padded(super().forward, x, self.partition_size, is_nhwc=False)


class ResizableHiera(hiera.Hiera):
    """Hiera with its position embedding and token order computed for each input."""

    def forward_intermediates(self, x: Tensor, *arguments: Any, **keywords: Any) -> list[Tensor]:
        """Return each stage's (N, C, h, w) output for (N, 3, H, W) images whose sides are multiples of 32."""
        size = tuple(x.shape[2:])
        strides = [self.q_stride] * (len(self.stage_ends) - 1)
        unroll = hiera.Unroll(size, self.patch_stride, strides)
        reroll = hiera.Reroll(size, self.patch_stride, strides, self.stage_ends, self.q_pool)
        # Each position within a window is resampled separately, because the embedding repeats from window to window.
        positions = pos_embed.resample_abs_pos_embed_polyphase(
            self._pos_embed(x.new_zeros(())), unroll.size, self.mask_unit_size[0], self.tokens_spatial_shape
        )
        tokens, features = unroll(self.patch_embed(x) + positions), []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in self.stage_ends:
                features.append(reroll(tokens, index).permute(0, 3, 1, 2))
        return features


def _get_bicubic_matrix(input_length: int, output_length: int, device: torch.device) -> Tensor:
    def build_matrix() -> Tensor:
        identity = torch.eye(input_length, device=device)[None, None]
        matrix: Tensor = F.interpolate(identity, (output_length, input_length), mode="bicubic", antialias=True)
        return matrix[0, 0]

    return get_constant(("bicubic matrix", input_length, output_length), device, build_matrix)


class MatrixResampledVit(vision_transformer.VisionTransformer):
    """A ViT that resamples its position embedding by matrix products, whose CUDA backward is deterministic."""

    def _pos_embed(self, x: Tensor) -> Tensor:
        if self.pos_embed is None or not self.dynamic_img_size:
            return super()._pos_embed(x)
        grid_size: Any = self.patch_embed.grid_size
        rows, columns = (
            _get_bicubic_matrix(*lengths, x.device) for lengths in zip(grid_size, x.shape[1:3], strict=True)
        )
        prefix_count = 0 if self.no_embed_class else self.num_prefix_tokens
        with torch.autocast(x.device.type, enabled=False):
            grid = (rows @ self.pos_embed[0, prefix_count:].view(grid_size[0], -1)).view(len(rows), grid_size[1], -1)
            tokens = (x + columns @ grid).flatten(1, 2)
        prefix_tokens: list[Tensor] = [token for token in (self.cls_token, self.reg_token) if token is not None]
        if prefix_tokens:
            prefix = torch.cat(prefix_tokens, 1) + (self.pos_embed[:, :prefix_count] if prefix_count else 0)
            tokens = torch.cat([prefix.expand(len(x), -1, -1), tokens], 1)
        output: Tensor = self.pos_drop(tokens)
        return output


_SUBCLASSES: dict[type, type[nn.Module]] = {
    vision_transformer.VisionTransformer: MatrixResampledVit,
    swin_transformer.SwinTransformerBlock: CachedMaskSwinBlock,
    maxxvit.PartitionAttentionCl: PaddedPartitionAttentionCl,
    maxxvit.ParallelPartitionAttention: PaddedParallelPartitionAttention,
    maxxvit.PartitionAttention2d: PaddedPartitionAttention2d,
    hiera.Hiera: ResizableHiera,
}


def remove_size_constraints(model: nn.Module) -> None:
    """Modify the layers of a timm `model` in place. Its output is unchanged at the sizes that timm accepts."""
    layers: list[Any] = list(model.modules())
    for layer in layers:
        if type(layer) in _SUBCLASSES:
            layer.__class__ = _SUBCLASSES[type(layer)]
        if hasattr(layer, "fuse_layers"):
            _crop_hrnet_upsampling(layer)
        if hasattr(layer, "dynamic_img_pad"):  # otherwise Swin refuses a size that its patch size does not divide
            layer.dynamic_img_pad = True
