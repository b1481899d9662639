"""A small detector with every kind of layer that methods depend on, and sessions and batches over it."""

import pytest
import torch
from torch import nn

from tta_bench.core.options import build_options
from tta_bench.core.protocols import PROTOCOLS
from tta_bench.core.registry import METHODS
from tta_bench.core.tasks import SHADOW_TASK, TaskSpec
from tta_bench.engine.protocols import Batch
from tta_bench.engine.runner import Workload
from tta_bench.engine.session import Session
from tta_bench.engine.source_model import SourceModel
from tta_bench.models.detector import Detector

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
CLASS_TASK = TaskSpec(("ground", "disc", "cup", "vessel"), metric="miou")


class TinyNetwork(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d, logit_count=1):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Sequential(nn.Conv2d(3, 6, 3, 2, 1, bias=False), norm(6), nn.SiLU(), nn.Dropout(0.5)),
            nn.Sequential(nn.Conv2d(6, 8, 3, 1, 1, bias=False), norm(8), nn.SiLU()),
        )
        self.decoder = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), norm(8), nn.SiLU(), nn.Conv2d(8, logit_count, 1))

    def forward(self, images):
        return 8 * self.decoder(self.encoder(2 * images - 1))


def generate_images(count=1, size=32, seed=0):
    """Return smooth random images in [0, 1]."""
    coarse = torch.rand(count, 3, 5, 5, generator=torch.Generator().manual_seed(seed))
    return nn.functional.interpolate(coarse, size=size, mode="bilinear")


def build_tiny_detector(norm=nn.BatchNorm2d, task=SHADOW_TASK):
    """Return fixed weights, with statistics from darker images, and logits of every class and varied confidence."""
    torch.manual_seed(3)
    model = Detector(TinyNetwork(norm, task.logit_count), task).train()
    with torch.no_grad():
        for seed in range(30):
            model(0.9 * generate_images(4, seed=100 + seed))
        logits = model.eval()(generate_images(4))
        model.network.decoder[-1].bias -= logits.transpose(0, 1).flatten(1).median(1).values / 8
    return model


def create_session(method, device="cpu", norm=nn.BatchNorm2d, seed=0, task=SHADOW_TASK, **options):
    """Return a session that is prepared and reset."""
    method = METHODS.get(method) if isinstance(method, str) else method
    device = torch.device(device)
    source = SourceModel(build_tiny_detector(norm, task).move_to_device(device, 32), device)
    session = Session(source, method, build_options(method.Options, options, "method"), seed)
    session.prepare(generate_images(seed=50 + index).to(device) for index in range(4))
    session.reset()
    return session


def create_workload(protocol_name, image_count, batch_size=2, size=32):
    """Return two epochs over generated images. Under `continual` the last batch is not adapted to."""
    protocol = PROTOCOLS[protocol_name]
    pixels = (255 * generate_images(image_count, size)).byte().permute(0, 2, 3, 1)
    groups = torch.arange(image_count).split(1 if protocol.is_episodic else batch_size)
    batches = [
        Batch(
            rows.tolist(),
            f"batch {index}",
            lambda rows=rows: pixels[rows].contiguous(),
            is_adapted=not (protocol.chains_shifts and index == len(groups) - 1),
        )
        for index, rows in enumerate(groups)
    ]
    return Workload(protocol, batches, range(1 if protocol.has_nested_epochs else 2, 3))
