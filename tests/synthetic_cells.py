"""Stored cells with simulated records, for the tests and the benchmark of tables and reports."""

import io
from dataclasses import replace
from functools import cache

import numpy as np
from PIL import Image

from tta_bench.core.hashing import compute_digest, derive_seed
from tta_bench.core.protocols import PROTOCOLS
from tta_bench.core.tasks import IGNORE_LABEL, SHADOW_TASK, TaskSpec
from tta_bench.metrics.binary import BINS, threshold_histograms
from tta_bench.metrics.calibration import CALIBRATION_BINS
from tta_bench.store.cells import build_directory_name, read_cell, write_outcome, write_spec
from tta_bench.store.context import Context, DomainData
from tta_bench.store.schema import CellSpec, ExampleImage, Outcome, Records

SPECIAL_CHARACTERS = "=<script>alert(\"x\")</script> 'q' $a_b$ 5% & a|b \\x{ [red]*"
METHODS = ("bn", "cotta", "eata", "eta", "grata", "intent", "memo", "sar", "tent", "tica", "tica-released", "vptta")
CLASS_TASK = TaskSpec(("sky", "road", "car", "person"), ignore_index=11, metric="miou")
POLYP_TASK = TaskSpec(("background", "polyp"), metric="dice")
EXAMPLE_ROLES = ("helped", "harmed", "typical", "harmed-2", "harmed-3")


def create_context(dataset="demo", backbone="resnet18", images=40, **changes):
    """Create a context. With `domains`, `dataset` is the source dataset, and each dataset has `images` images."""
    train_seed = changes.pop("train_seed", None)
    protocol = changes.pop("protocol", "episodic")
    model = changes.pop("model", f"trained on {dataset}")
    batch_size = 1 if PROTOCOLS[protocol].is_episodic else 4
    default = Context(
        dataset,
        "test",
        images,
        compute_digest(dataset),
        ("none",),
        backbone,
        model,
        compute_digest(backbone, model),
        128,
        protocol,
        batch_size,
    )
    if domains := changes.get("domains"):
        datasets = (*domains, dataset) if PROTOCOLS[protocol].chains_shifts else domains
        image_count = images * len(set(datasets))
        domain_data = tuple(DomainData(images, images, compute_digest(name)) for name in datasets)
        default = replace(default, images=image_count, data_digest=compute_digest(datasets), domain_data=domain_data)
    context = replace(default, **changes)
    return context if train_seed is None else set_train_seed(context, train_seed)


def set_train_seed(context, train_seed):
    training_digest = context.training_digest or context.model_digest
    model_digest = compute_digest(training_digest, train_seed)
    return replace(context, train_seed=train_seed, training_digest=training_digest, model_digest=model_digest)


def create_spec(context, method, seed=0, epochs=5, **changes):
    epochs = 0 if method == "source" else epochs
    control_of = method.removesuffix("-lr0") if method.endswith("-lr0") else None
    options = {} if method == "source" else {"lr": 0.0 if control_of else 1e-3}
    command = f"tta-bench run --methods {control_of or method} --datasets {context.dataset} --seeds {seed}"
    citation = "" if method == "source" else f"The authors of {control_of or method}, 2021."
    default = CellSpec(
        context,
        method,
        options,
        (),
        compute_digest(control_of or method),
        seed,
        epochs,
        (epochs,),
        control_of,
        1.0,
        command,
        citation,
    )
    return replace(default, **changes)


def create_records(counts, epochs=(5,), names=None, groups=None, stages=None, seconds=0.1):
    """Create records with exactly these `counts`, of shape (epochs, images, classes, classes)."""
    counts = np.asarray(counts)
    histograms, confusion = None, counts.astype(np.uint32)
    if counts.shape[-1] == 2:
        histograms, confusion = np.zeros((*counts.shape[:-1], BINS), np.uint32), None
        histograms[..., BINS // 2 - 1 : BINS // 2 + 1] = counts
    names = np.array([f"{index:04}.png" for index in range(counts.shape[1])] if names is None else names)
    costs = np.ones(counts.shape[:2], np.float32) * np.maximum(epochs, 0.2, dtype=np.float32)[:, None]
    groups = names if groups is None else np.array(groups)
    stages = np.zeros(len(names), np.int64) if stages is None else np.array(stages)
    return Records(np.array(epochs), names, groups, stages, histograms, costs * seconds, costs * 2, costs, confusion)


def simulate_records(spec, gain=0.0, scenes=None, seconds=0.1, noise=0.12, distances=False):
    """Simulate records in the seed's stream order. `gain` widens the margin of the true class's logit.

    In the stage that measures forgetting, every gain is a loss.
    """
    context, stages = spec.context, spec.context.stages
    image_count = stages[0].images
    epochs = (
        list(range(1, spec.epochs + 1)) if context.protocol_spec.has_nested_epochs and spec.epochs else [spec.epochs]
    )
    data_rng = np.random.default_rng(derive_seed(context.data_digest))
    method_rng = np.random.default_rng(derive_seed(spec.method, context.key))
    scene = np.arange(image_count) % (scenes or image_count)
    shadow = 40_000 * data_rng.beta(2, 7, image_count)
    pixels = np.stack([40_000 - shadow, shadow], -1).astype(int) + 1
    gap = data_rng.normal(2.6, 0.6, image_count)[scene] + derive_seed(context.model_digest) % 100 / 200
    jitter = np.random.default_rng(spec.seed).normal(0, 0.05, image_count)
    is_forgetting = np.array([[bool(context.domains) and not stage.is_adapted] for stage in stages])
    gains = np.where(is_forgetting, -abs(gain), gain)
    effect = (gains + noise * (method_rng.normal(0, 1, image_count)[scene] + jitter * 4)) * (spec.method != "source")
    severity = np.array(
        [abs(float(stage.shift.partition(":")[2] or 0)) + 0.4 * (stage.dataset != context.dataset) for stage in stages]
    )
    gaps = gap - 2 * np.tanh(severity)[:, None] + np.sqrt(np.array(epochs) / 5)[:, None, None] * effect
    gaps = gaps.reshape(len(epochs), -1)

    order_rng = np.random.default_rng(spec.seed)
    order = order_rng.permutation(image_count)
    rows = np.concatenate([stage * image_count + order for stage in range(len(stages))])
    if context.protocol_spec.mixes_stages:
        rows = order_rng.permutation(rows)
    names, groups = (
        [f"{row % image_count:04}.png" for row in rows],
        [f"scene {scene[row % image_count]}" for row in rows],
    )
    gaps, class_count = gaps[:, rows], context.task.class_count
    if context.task.is_binary:
        histograms = simulate_histograms(gaps, pixels[rows % image_count])
        counts = threshold_histograms(histograms)
    else:
        class_pixels = 40_000 * data_rng.dirichlet(np.linspace(3, 0.5, class_count), image_count)
        histograms, counts = None, simulate_confusion(gaps, class_pixels.astype(int)[rows % image_count])
    records = create_records(counts, epochs, names, groups, rows // image_count, seconds)
    hd95 = 60 * np.exp(-gaps[..., None] / 2) * np.linspace(1, 2, class_count - 1) if distances else None
    return replace(records, histograms=histograms, calibration=simulate_calibration(counts), hd95=hd95)


def simulate_histograms(gaps, pixels):
    centers = gaps[..., None, None] * np.array([[-1.15], [0.85]])
    below = 1 / (1 + np.exp(centers - (np.arange(1, BINS) - BINS // 2) / 4))
    total = np.broadcast_to(pixels[..., None], (*below.shape[:-1], 1))
    return np.diff((below * total).astype(int), prepend=0, append=total).astype(np.uint32)


def simulate_confusion(gaps, pixels):
    """Spread each class's errors evenly over the other classes. Later classes are harder."""
    class_count = pixels.shape[-1]
    error_rates = 1 / (1 + np.exp(gaps[..., None] * np.linspace(1.2, 0.5, class_count)))
    errors = (pixels * error_rates / (class_count - 1)).astype(int)[..., None]
    return np.where(np.eye(class_count, dtype=bool), pixels[..., None] - errors * (class_count - 1), errors)


def simulate_calibration(counts):
    """Put the errors in less confident bins than the correct pixels."""
    correct = counts.trace(0, -2, -1)[..., None]
    confidence = (np.arange(CALIBRATION_BINS) + 0.5) / CALIBRATION_BINS
    is_possible = confidence > 1 / counts.shape[-1]

    def distribute(totals, weights):
        return np.diff(np.round(totals * weights.cumsum() / weights.sum()), prepend=0)

    correct_pixels = distribute(correct, is_possible * confidence**12)
    pixels = correct_pixels + distribute(counts.sum((-2, -1))[..., None] - correct, is_possible * confidence)
    return np.stack([pixels, correct_pixels, pixels * confidence], -1)


@cache
def encode_example_png(epochs, side=128, task=SHADOW_TASK):
    y, x = np.mgrid[:side, :side] / side
    discs = [np.hypot(x - 0.5 - offset, y - 0.5) < 0.3 for offset in (0, 0.15, *np.linspace(0.12, 0.03, epochs))]
    photograph = np.random.default_rng(0).normal(170, 12, (side, side, 3)) * (1 - 0.5 * discs[0])[..., None]
    masks = [255 * disc for disc in discs]
    if not task.is_binary:
        masks = [np.where(disc, task.class_count - 1, y * (task.class_count - 1) // 1) for disc in discs]
        masks[0][-8:] = IGNORE_LABEL
    tiles = [photograph.clip(0, 255), *(np.repeat(mask[..., None], 3, -1) for mask in masks)]
    buffer = io.BytesIO()
    Image.fromarray(np.concatenate(tiles, 1).astype(np.uint8)).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def write_cell(results, spec, records=None, status="done", examples=False, **outcome):
    directory = results / "cells" / build_directory_name(spec)
    write_spec(directory, spec)
    if status == "done":
        records = records or simulate_records(spec)
        example_images = [
            ExampleImage(role, row, f"{role}.png")
            for row, role in enumerate(EXAMPLE_ROLES[: len(records.names)])
            if examples
        ]
        files = (
            dict.fromkeys(
                [example.file for example in example_images],
                encode_example_png(len(records.epochs), task=spec.context.task),
            )
            if example_images
            else {}
        )
        default_outcome = {"hardware": "Test CPU, 2 threads", "versions": {"torch": "2.9"}, "peak_memory_mb": 500.0}
        write_outcome(
            directory, Outcome("done", examples=tuple(example_images), **default_outcome | outcome), records, files
        )
    elif status != "missing":
        write_outcome(directory, Outcome(status, **outcome))
    return read_cell(directory)


def write_sweep(
    results, context, gains, seeds=(0,), scenes=None, examples=False, train_seeds=(), distances=False, **changes
):
    """Write `source` and a cell for each method of `gains`. Later methods cost more."""
    cells = []
    for seed_context in [set_train_seed(context, train_seed) for train_seed in train_seeds] or [context]:
        for seed in seeds:
            for rank, (method, gain) in enumerate({"source": 0, **gains}.items()):
                cell_spec = create_spec(seed_context, method, seed, **(changes if rank else {}))
                records = simulate_records(cell_spec, gain, scenes, 0.02 * 1.35**rank, distances=distances)
                cells.append(write_cell(results, cell_spec, records, examples=examples and rank > 0))
    return cells


def write_option_sweep(results, context, method, option, gains, **changes):
    """Write `source`, and `method` at each value of `option` that is a key of `gains`. The default lr is 1e-3."""
    cells = []
    for value, gain in gains.items():
        options, is_default = {"lr": 1e-3, option: value}, (option, value) == ("lr", 1e-3)
        changed_options = () if is_default else (option,)
        cells += write_sweep(
            results, context, {method: gain}, options=options, changed_options=changed_options, **changes
        )
    return list({cell.directory: cell for cell in cells}.values())
