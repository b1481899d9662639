"""Compare test-time adaptation methods on image segmentation.

The names here are the public API. They are imported lazily, so that `import tta_bench` does not load torch.
"""

from pathlib import Path

lazy from tta_bench.adaptation.adapter import Adapter
lazy from tta_bench.adaptation.colours import colour_evidence, guided_filter
lazy from tta_bench.adaptation.distortion import distort
lazy from tta_bench.adaptation.fourier import LowFrequencies
lazy from tta_bench.adaptation.logits import (
    clamp_logits,
    compute_cross_entropy,
    compute_divergence,
    compute_foreground_logit,
    compute_probabilities,
    count_classes,
    entropy,
    mean_prediction,
    predict_classes,
)
lazy from tta_bench.adaptation.moments import channel_moments
lazy from tta_bench.adaptation.normalization import (
    BlendedStatistics,
    batch_norms,
    drifting_statistics,
    norm_parameters,
    use_batch_statistics,
)
lazy from tta_bench.adaptation.parameters import Weights
lazy from tta_bench.adaptation.quantiles import compute_quantile
lazy from tta_bench.adaptation.randomness import draw_random
lazy from tta_bench.adaptation.stages import last_stage
lazy from tta_bench.adaptation.views import Views, aligned_logits
lazy from tta_bench.api.check import check
lazy from tta_bench.api.explain import explain
lazy from tta_bench.api.load_results import load_results
lazy from tta_bench.api.predict import predict
lazy from tta_bench.api.run import run
lazy from tta_bench.api.score import score
lazy from tta_bench.api.table import table
lazy from tta_bench.api.train import train
lazy from tta_bench.api.tune import tune
lazy from tta_bench.api.wrap_model import wrap_model
lazy from tta_bench.api.write_report import write_report
lazy from tta_bench.config.settings import Settings
lazy from tta_bench.core.errors import InputError, NotApplicable
lazy from tta_bench.core.options import Range, option
lazy from tta_bench.core.registry import register_backbone, register_dataset, register_method
lazy from tta_bench.data.dataset import Dataset, Sample
lazy from tta_bench.data.directories import folder_dataset
lazy from tta_bench.data.pairing import pair_folders
lazy from tta_bench.engine.adapted_model import AdaptedModel
lazy from tta_bench.models.checkpoint import load_detector

__all__ = [
    "AdaptedModel",
    "Adapter",
    "BlendedStatistics",
    "Dataset",
    "InputError",
    "LowFrequencies",
    "NotApplicable",
    "Range",
    "Sample",
    "Settings",
    "Views",
    "Weights",
    "aligned_logits",
    "batch_norms",
    "channel_moments",
    "check",
    "clamp_logits",
    "colour_evidence",
    "compute_cross_entropy",
    "compute_divergence",
    "compute_foreground_logit",
    "compute_probabilities",
    "compute_quantile",
    "count_classes",
    "distort",
    "draw_random",
    "drifting_statistics",
    "entropy",
    "explain",
    "folder_dataset",
    "guided_filter",
    "last_stage",
    "load_detector",
    "load_results",
    "mean_prediction",
    "norm_parameters",
    "option",
    "pair_folders",
    "predict",
    "predict_classes",
    "register_backbone",
    "register_dataset",
    "register_method",
    "run",
    "score",
    "table",
    "train",
    "tune",
    "use_batch_statistics",
    "wrap_model",
    "write_report",
]

# Python started in a checkout imports this directory, not the installed one, and methods/ and datasets/ lie beside it.
if (Path(__file__).parents[1] / "methods" / "tent.py").exists():
    __path__.append(str(Path(__file__).parents[1]))
