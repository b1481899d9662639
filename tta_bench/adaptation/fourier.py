"""The lowest frequencies of an image. They are so few that two small matrix products replace the FFT."""

import torch
from torch import Tensor


class LowFrequencies:
    """The `side` x `side` Fourier coefficients of (..., H, W) `images` around the constant term.

    Attributes:
        coefficients: (..., side, side), in the order of `fftshift`.
    """

    def __init__(self, images: Tensor, side: int) -> None:
        self.images = images
        frequencies = torch.arange(side, device=images.device)[:, None] - side // 2
        self.rows, self.columns = (
            torch.exp(-2j * torch.pi * frequencies * torch.arange(length, device=images.device) / length)
            for length in images.shape[-2:]
        )
        self.coefficients = self.rows @ (images.to(self.rows.dtype) @ self.columns.T)

    def amplified(self, gain: Tensor) -> Tensor:
        """Return the real part of the images with `coefficients` multiplied by `1 + gain`."""
        height, width = self.images.shape[-2:]
        change = self.rows.mH @ (gain * self.coefficients / (height * width)) @ self.columns.conj()
        return self.images + change.real
