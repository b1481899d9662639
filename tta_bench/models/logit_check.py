"""Tell a network that returns logits from one that returns probabilities."""

import math
from collections.abc import Callable, Generator, Iterable

import torch
from torch import Tensor

from tta_bench.core.errors import InputError
from tta_bench.core.sizes import ImageSize, get_shape

PERTURBED_TENSOR_COUNT = 4
PERTURBATION_SCALE = 1e3
LOG_SOFTMAX_TOLERANCE = 1e-2  # allows for bfloat16


def create_probe_images(size: ImageSize, device: torch.device) -> Tensor:
    """Create (2, 3, H, W) images, noise and a ramp from black to white, without using the global generator."""
    noise = torch.rand(3, *get_shape(size), generator=torch.Generator().manual_seed(0))
    return torch.stack([noise, torch.linspace(0, 1, noise.shape[-1]).expand_as(noise)]).to(device)


def _generate_outputs(compute_output: Callable[[], Tensor], parameters: Iterable[Tensor]) -> Generator[Tensor]:
    """Yield the model's output, then its outputs with one parameter moved far in each direction."""
    yield compute_output()
    parameters = [parameter for parameter in parameters if parameter.is_floating_point()]
    # The output layer's parameters are among the smallest or the last registered.
    candidates = sorted(parameters, key=Tensor.numel)[:PERTURBED_TENSOR_COUNT]
    generator = torch.Generator().manual_seed(0)
    for parameter in dict.fromkeys(candidates + parameters[-PERTURBED_TENSOR_COUNT:]):
        original = parameter.clone()
        perturbation = PERTURBATION_SCALE * torch.randn(parameter.shape, generator=generator).to(parameter)
        for sign in (1, -1):
            try:
                parameter.copy_(original + sign * perturbation)
                output = compute_output()
            finally:
                parameter.copy_(original)
            yield output


@torch.no_grad()
def check_returns_logits(compute_output: Callable[[], Tensor], parameters: Iterable[Tensor]) -> None:
    """Refuse a model whose output cannot take both signs, such as one that ends in a sigmoid or a softmax.

    The range of the output does not decide: an untrained model's logits can all lie in [0, 1]. Such logits change
    sign when the output layer's parameters are perturbed, and probabilities or log-probabilities never do. A
    log-softmax over several channels passes, because its softmax is that of the logits.

    Args:
        compute_output: Runs the model in evaluation mode, and returns its unreduced (N, channels, h, w) output.
        parameters: The model's parameters, which are unchanged afterwards.

    Raises:
        InputError: The output keeps one sign.
    """
    minimum, maximum = math.inf, -math.inf
    for output in _generate_outputs(compute_output, parameters):
        if minimum > maximum and output.shape[1] > 1 and output.logsumexp(1).abs().max() < LOG_SOFTMAX_TOLERANCE:
            return
        if (values := output[~output.isnan()]).numel():
            minimum, maximum = min(minimum, values.min().item()), max(maximum, values.max().item())
        # Bicubic upsampling of probabilities undershoots 0, but by less than half of their range.
        if min(-minimum, maximum) > min(1, max(-minimum, maximum)) / 2:
            return
    if minimum > maximum:
        raise InputError("The backbone returned only NaN. Expected finite logits.")
    raise InputError(
        f"The backbone returns probabilities or other values of one sign (from {minimum:.3g} to {maximum:.3g}), "
        "but logits are expected. Remove its final sigmoid, softmax or other activation."
    )
