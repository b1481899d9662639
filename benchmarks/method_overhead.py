"""Each method's time for one episode (reset, one step, predict) over the time of its passes through the model.

The passes are timed inside the episode itself, so they are those of the method's own batches, sizes and trained
parameters. Work that a method hooks into the model's layers is part of them; `per pass` shows it, as the time of
a counted pass over that of a plain forward pass, or of a plain backward pass to all weights.

    python benchmarks/method_overhead.py --device cpu --threads 1
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from tta_bench.backends.devices import describe_hardware, resolve_device
from tta_bench.core.errors import NotApplicable
from tta_bench.core.options import build_options
from tta_bench.core.registry import METHODS
from tta_bench.engine.session import Session
from tta_bench.engine.source_model import SourceModel, load_source_model
from tta_bench.models.detector import Backbone, Detector


class Stopwatch:
    """Process time on a CPU, which other programs disturb less than the wall clock."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.seconds = device, 0.0

    def _read_clock(self) -> float:
        if self.device.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run_timed(*arguments: Any, **settings: Any) -> Any:
            start = self._read_clock()
            result = function(*arguments, **settings)
            self.seconds += self._read_clock() - start
            return result

        return run_timed


@contextmanager
def time_passes(device: torch.device) -> Iterator[Stopwatch]:
    stopwatch = Stopwatch(device)
    with ExitStack() as patches:
        for owner, name in ((Detector, "forward"), (torch.autograd, "backward"), (torch.autograd, "grad")):
            patches.enter_context(patch.object(owner, name, stopwatch.wrap_function(getattr(owner, name))))
        yield stopwatch


def time_plain_passes(source: SourceModel, image: torch.Tensor) -> tuple[float, float]:
    source.snapshot.restore()
    forward, backward = Stopwatch(source.device), Stopwatch(source.device)
    backward.wrap_function(torch.autograd.backward)(forward.wrap_function(source.model)(image).mean())
    return forward.seconds, backward.seconds


def time_episode(session: Session, image: torch.Tensor) -> tuple[float, ...]:
    """Return the total seconds, seconds in passes, seconds of as many plain passes, and the two counts."""
    plain, whole = time_plain_passes(session.source, image), Stopwatch(session.source.device)
    with time_passes(session.source.device) as passes:
        (prediction,) = whole.wrap_function(list)(session.run_episode(image, "image", range(1, 2)))
    cost = prediction.read_cost()
    plain_seconds = cost.forward_passes * plain[0] + cost.backward_passes * plain[1]
    return whole.seconds, passes.seconds, plain_seconds, cost.forward_passes, cost.backward_passes


def build_random_source(backbone: str, image: torch.Tensor, device: torch.device) -> SourceModel:
    """Random weights, with logits spread so that the methods that select confident pixels find some."""
    model = Backbone.from_name(backbone).build(image.shape[-1], {}, pretrained=False)
    with torch.no_grad():
        for _ in range(20):
            logits = model.train()(image)
        for parameter in model.decoder.get_submodule("classify").parameters():
            parameter.mul_(3 / logits.std())
    return SourceModel(model.move_to_device(device, image.shape[-1]), device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--methods", default=",".join(METHODS.list_names()))
    parser.add_argument("--backbone", default="resnet18", help="built with random weights")
    parser.add_argument("--checkpoint", type=Path, help="in place of --backbone")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    device = torch.device(resolve_device(options.device))
    image = torch.nn.functional.interpolate(torch.rand(1, 3, 16, 16), size=options.size, mode="bilinear")
    if options.checkpoint:
        source = load_source_model(options.checkpoint, options.size, str(device))
    else:
        source = build_random_source(options.backbone, image, device)
    image = image.to(device)
    print(f"{options.checkpoint or options.backbone} at {options.size} px on {describe_hardware(device)}")
    print(f"{'method':14} forward backward  episode ms  passes ms  ratio  per pass")
    for name in options.methods.split(","):
        method = METHODS.get(name)
        session = Session(source, method, build_options(method.Options, {}, name), seed=0)
        try:
            session.prepare([image])
            runs = [time_episode(session, image) for _ in range(1 + options.repeats)][1:]
        except NotApplicable as reason:
            print(f"{name:14} not applicable: {reason}")
            continue
        whole, passes, plain, forward, backward = map(statistics.median, zip(*runs, strict=True))
        if not (session.is_stateless or backward):
            raise SystemExit(f"{name} took no step, so its time would mean nothing.")
        times = f"{1000 * whole:11.0f} {1000 * passes:10.0f} {whole / passes:6.2f} {passes / plain:9.2f}"
        print(f"{name:14} {forward:7.0f} {backward:8.0f} {times}", flush=True)


if __name__ == "__main__":
    main()
