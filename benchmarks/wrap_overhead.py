"""The time of `wrap_model(model, "tent")` over that of a bare loop with the same step and prediction.

`bare` is plain PyTorch. `bare, same kernels` runs that loop on the memory format and kernels that `wrap_model`
selects, so the ratio to it is the cost of the wrapper alone. The loops alternate, and each ratio is a median of pairs.

    python benchmarks/wrap_overhead.py --device cpu --threads 1
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
from measurement import print_table
from torch import Tensor, nn

import tta_bench
from tta_bench.backends.devices import describe_hardware, resolve_device
from tta_bench.models.detector import Backbone, Detector

type Step = Callable[[Tensor], Tensor]


def create_bare_step(model: nn.Module) -> Step:
    """Configure `model` for TENT in place, and return a function that adapts and then predicts."""
    model.eval().requires_grad_(False)
    layers = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in layers:
        layer.requires_grad_(True)
        layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None
    optimizer = torch.optim.Adam([parameter for layer in layers for parameter in layer.parameters()], 1e-3, fused=True)

    def adapt_and_predict(images: Tensor) -> Tensor:
        logits = predict_logits(images)
        torch.autograd.backward((nn.functional.softplus(logits) - logits * logits.sigmoid()).mean())
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            return predict_logits(images)

    def predict_logits(images: Tensor) -> Tensor:
        logits: Tensor = model(images)
        is_full_size = logits.shape[2:] == images.shape[2:]
        return logits if is_full_size else nn.functional.interpolate(logits, images.shape[2:], mode="bilinear")

    return adapt_and_predict


def measure_step(step: Step, images: Tensor) -> float:
    start = time.perf_counter()
    step(images)
    if images.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_size(backbone: str, size: int, device: torch.device, seconds: float) -> list[object]:
    """Return one table row."""
    network = Backbone.from_name(backbone).build(size, {}, pretrained=False).network.to(device)
    images = nn.functional.interpolate(torch.rand(1, 3, 16, 16), size=size, mode="bilinear").to(device)
    steps: list[Step] = [
        create_bare_step(copy.deepcopy(network)),
        create_bare_step(Detector(copy.deepcopy(network)).move_to_device(device, size)),
        tta_bench.wrap_model(network, "tent"),
    ]
    bare_logits, _, wrapped_logits = (step(images) for step in steps)
    if (bare_logits - wrapped_logits).abs().mean() > 0.05 * bare_logits.std():
        raise SystemExit("The wrapped model's logits differ from the bare loop's, so their times are not comparable.")
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < 5 or time.perf_counter() < deadline:
        rounds.append([measure_step(step, images) for step in steps])
    milliseconds = [f"{1000 * statistics.median(times):.1f}" for times in zip(*rounds, strict=True)]
    ratios = [f"{statistics.median(times[2] / times[index] for times in rounds):.3f}" for index in range(2)]
    return [size, *milliseconds, *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backbone", default="resnet18", help="built with random weights")
    parser.add_argument("--sizes", type=int, nargs="+", default=[128, 400])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=15, help="of timing at each size")
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    device = torch.device(resolve_device(options.device))
    print(f"tent with {options.backbone}, one image per call, on {describe_hardware(device)}\n")
    print_table(
        ["px", "bare ms", "bare, same kernels ms", "wrapped ms", "wrapped / bare", "wrapped / same kernels"],
        [measure_size(options.backbone, size, device, options.seconds) for size in options.sizes],
    )


if __name__ == "__main__":
    main()
