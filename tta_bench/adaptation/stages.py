"""Lookup of an encoder's last stage by its structure, since every family names it differently."""

from torch import nn

from tta_bench.adaptation.normalization import norm_parameters


def last_stage(encoder: nn.Module) -> nn.Module:
    """Return the last submodule with normalization layers, at the first depth where it holds at most half of them."""
    half_count, stage = len(norm_parameters(encoder)) / 2, encoder
    while children := [child for child in stage.children() if norm_parameters(child)]:
        stage = children[-1]
        if len(norm_parameters(stage)) <= half_count:
            break
    return stage
