"""The yardstick's results beside those of `tta-bench run`, with the same weights and random views.

python benchmarks/agreement.py DATASET CHECKPOINT [--limit N] [--device cuda] [--out RESULTS]
"""

import argparse
import copy
import tempfile
from pathlib import Path

import numpy as np
import plain_tta
import torch
from measurement import print_table
from torch import Tensor
from torch.nn import functional as F

import tta_bench
from tta_bench.backends.devices import resolve_device, seed_everything
from tta_bench.core.hashing import derive_seed
from tta_bench.core.registry import METHODS
from tta_bench.data.lookup import open_dataset
from tta_bench.engine.source_model import load_source_model
from tta_bench.metrics.binary import compute_ber, threshold_histograms
from tta_bench.models.checkpoint import read_checkpoint_info
from tta_bench.sweep.sessions import start_session

EPOCHS = 5
PLAIN_NAMES = {
    "encoder.model.": "encoder.",
    "encoder.normalise.mean": "mean",
    "encoder.normalise.deviation": "std",
    "decoder.fuse.": "fuse.0.",
    "decoder.norm.": "fuse.1.",
    "decoder.": "",
}


def draw_shared_views(image: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return tta-bench's random views, applied in the yardstick's way."""
    views, shape = tta_bench.Views.draw(count), [count, *image.shape[1:]]
    scale, offset = views.scale.flip(1), views.offset.flip(1)
    forward, back = (
        F.affine_grid(torch.cat([torch.diag_embed(s), t[..., None]], 2).to(image), shape, align_corners=False)
        for s, t in ((scale, offset), (1 / scale, -offset / scale))
    )
    return F.grid_sample(image.expand(shape), forward, padding_mode="border", align_corners=False), back


def load_plain_model(checkpoint: Path) -> plain_tta.Detector:
    info, weights = read_checkpoint_info(checkpoint), {}
    for name, tensor in tta_bench.load_detector(checkpoint).network.state_dict().items():
        prefix = next(prefix for prefix in PLAIN_NAMES if name.startswith(prefix))
        weights[PLAIN_NAMES[prefix] + name.removeprefix(prefix)] = tensor
    model = plain_tta.Detector(info.backbone, info.size, pretrained=False)
    model.load_state_dict(weights)
    return model


def run_plain_method(method: str, images: list[Path], checkpoint: Path, device: str) -> tuple[float, float]:
    """Return the pooled BER after five epochs, and the mean logit gap after one step on the first image."""
    size, model = read_checkpoint_info(checkpoint).size, load_plain_model(checkpoint).to(device)
    trained, loss = plain_tta.configure_model(model, method), getattr(plain_tta, f"compute_{method}_loss", None)
    source, counts, gap = copy.deepcopy(model.state_dict()), np.zeros(4, np.int64), 0.0
    adapter = METHODS.get(method)
    session = start_session(load_source_model(checkpoint, size, device), adapter, adapter.Options(), 0, [], size)
    for path in images:
        image, mask = plain_tta.load_sample(path, size, device)
        model.load_state_dict(source)
        optimizer = loss and torch.optim.Adam(trained, lr=1e-5 if method == "tica" else 1e-3)
        for epoch in range(1, EPOCHS + 1 if loss else 2):
            if loss and optimizer:
                seed_everything(derive_seed(0, "adapt", (path.stem, epoch)))
                optimizer.zero_grad()
                loss(model.train(method == "tica"), image).backward()
                optimizer.step()
            if path == images[0] and epoch == 1:
                logits = next(session.run_episode(image, path.stem, range(1, 2))).logits
                gap = (copy.deepcopy(model).eval()(image) - logits).abs().mean().item()
        counts += plain_tta.count_confusion(model, image, mask)
    return float(compute_ber(counts.reshape(2, 2))), gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, help="a results directory that may already hold the cells")
    options = parser.parse_args()
    plain_tta.draw_views = draw_shared_views
    images = [sample.image for sample in open_dataset(options.dataset).splits["test"][: options.limit]]
    device, rows = resolve_device(options.device), []
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"datasets": [options.dataset], "checkpoint": options.checkpoint, "limit": options.limit}
        for cell in tta_bench.run(**settings, device=device, out=options.out or scratch).cells:
            ber = float(compute_ber(threshold_histograms(cell.load_records().histograms[-1]).sum(0)))
            plain, gap = run_plain_method(cell.spec.method, images, options.checkpoint, device)
            rows.append([f"`{cell.spec.method}`", f"{gap:.0e}", f"{plain:.3f}", f"{ber:.3f}"])
    print_table(["method", "mean logit gap after one step", "plain BER", "tta-bench BER"], rows)


if __name__ == "__main__":
    main()
