import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tta_bench import (
    Adapter,
    BlendedStatistics,
    LowFrequencies,
    NotApplicable,
    Range,
    batch_norms,
    channel_moments,
    option,
    register_method,
)


class Prompt(NamedTuple):
    gain: Tensor  # the multiplier on the amplitudes, less 1
    amplitudes: Tensor  # of its image
    position: int  # of its image in the stream, from 1


@register_method("vptta")
class Vptta(Adapter):
    """Learns for each image a gain on its lowest frequencies that brings BatchNorm's inputs near the source's."""

    citation = "Chen et al., Each Test Image Deserves A Specific Prompt, CVPR 2024"
    supports_multiclass = True

    @dataclass(frozen=True)
    class Options:
        lr: float = option(0.01, "Adam's learning rate", search=Range(1e-3, 1e-1, log=True))
        side: int | None = option(None, "of the prompt; none is 1% of the shorter side", at_least=1, at_most=32)
        warm_up: float = option(5.0, "how slowly test statistics fade", at_least=1e-3, search=Range(0.1, 10, log=True))
        memory: int = option(40, "how many prompts are kept", at_least=1)
        neighbours: int = option(16, "how many of those a new prompt starts from", at_least=1)

    def setup(self) -> None:
        if not batch_norms(self.model.encoder):
            raise NotApplicable("the encoder has no BatchNorm statistics to match")
        self.blend = BlendedStatistics(self.model.encoder, unbiased=True)
        for layer in self.blend.source:
            layer.register_forward_pre_hook(self.record_statistics_distance)
        self.gain = torch.zeros(0, device=next(self.model.buffers()).device)  # an image decides its shape
        self.optimizer = self.adam([self.gain], self.options.lr, betas=(0.9, 0.99))
        self.prompts: dict[bytes, Prompt] = {}
        self.distances: list[Tensor] = []
        self.image_count = 0

    def adapt(self, images: Tensor) -> None:
        for image in images:
            key, low, prompt = self.find_prompt(image)
            self.image_count = max(self.image_count, prompt.position)
            self.gain.data = prompt.gain.clone()
            self.predict_with_prompt(low, prompt._replace(gain=self.gain))
            self.descend(torch.stack(self.distances))
            self.distances.clear()
            self.prompts.pop(key, None)  # the newest is last
            self.prompts[key] = prompt._replace(gain=self.gain.detach())
        self.prompts = dict(list(self.prompts.items())[-max(self.options.memory, len(images)) :])

    def predict(self, images: Tensor) -> Tensor:
        return torch.cat([self.predict_with_prompt(low, prompt) for _, low, prompt in map(self.find_prompt, images)])

    def predict_with_prompt(self, low: LowFrequencies, prompt: Prompt) -> Tensor:
        with self.blend.at(source_weight=1 - 1 / (prompt.position**0.5 / self.options.warm_up + 1)):
            logits: Tensor = self.model(low.amplified(prompt.gain)[None])
        return logits

    def record_statistics_distance(self, layer: Any, inputs: tuple[Tensor, ...]) -> None:
        """Compare the input's statistics with the layer's running ones, which hold the blend during this hook."""
        if torch.is_grad_enabled():
            mean, variance = channel_moments(inputs[0])
            count = inputs[0].numel() / len(mean)
            variance = variance * (count / max(1, count - 1))
            deviation, blended = (variance + layer.eps).sqrt(), (layer.running_var + layer.eps).sqrt()
            self.distances.append(((mean - layer.running_mean).abs() + (deviation - blended).abs()).mean())

    def find_prompt(self, image: Tensor) -> tuple[bytes, LowFrequencies, Prompt]:
        """Return the image's key, frequencies and prompt: its own if that is still kept, or one from similar images."""
        key = hashlib.sha256(image.cpu().numpy().tobytes()).digest()
        low = LowFrequencies(image, self.options.side or max(1, min(image.shape[1:]) // 100))
        if key in self.prompts:
            return key, low, self.prompts[key]
        amplitudes, kept = low.coefficients.abs(), list(self.prompts.values())[-self.options.memory :]
        gain = torch.zeros_like(amplitudes)
        if len(kept) >= self.options.neighbours:
            features = torch.stack([prompt.amplitudes.flatten() for prompt in kept])
            similarity, nearest = torch.cosine_similarity(features, amplitudes.flatten()).topk(self.options.neighbours)
            gain = torch.stack([prompt.gain for prompt in kept], -1)[..., nearest] @ (similarity / 0.2).softmax(0)
        return key, low, Prompt(gain, amplitudes, self.image_count + 1)
