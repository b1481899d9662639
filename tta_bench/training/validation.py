"""A model's score on held-out samples, with the decision rule and the metrics of a sweep."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tta_bench.backends.devices import to_float_images
from tta_bench.backends.pipeline import prefetch_tensors
from tta_bench.core.sizes import ImageSize
from tta_bench.data.dataset import Sample
from tta_bench.data.images import read_image
from tta_bench.data.masks import read_sample_mask
from tta_bench.metrics.binary import threshold_histograms
from tta_bench.metrics.definitions import get_metric
from tta_bench.metrics.distances import compute_hd95
from tta_bench.metrics.image_statistics import ImageStatistics
from tta_bench.models.detector import Detector
from tta_bench.ops.histograms import count_pixels, decode_counts


@torch.no_grad()
def compute_validation_score(
    model: Detector, samples: Sequence[Sample], size: ImageSize, device: torch.device
) -> float:
    """Return the metric of the model's task in evaluation mode at input `size`, scored at each mask's own size."""

    def load_image(sample: Sample) -> Tensor:
        return torch.from_numpy(read_image(sample.image, size))[None]

    task, metric = model.task, get_metric(None, model.task)
    model.eval()
    decoded_counts, distances = [], []
    for sample, pixels in prefetch_tensors(load_image, samples, device):
        mask = read_sample_mask(sample)
        classes, codes = count_pixels(model(to_float_images(pixels))[0], torch.tensor(mask, device=device))
        decoded_counts.append(decode_counts(codes.long().cpu().numpy(), task.class_count))
        if metric.optional_field == "hd95":
            distances.append(compute_hd95(classes.cpu().numpy(), mask, task.class_count))
    counts, calibration = map(np.stack, zip(*decoded_counts, strict=True))
    confusion = threshold_histograms(counts) if task.is_binary else counts
    return metric.compute(
        ImageStatistics.from_counts(confusion, calibration, np.stack(distances) if distances else None)
    )
