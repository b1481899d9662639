"""A training job: one source model, identified by everything that determines its weights, and cached."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout

from tta_bench.backends.devices import use_device
from tta_bench.core.code_digest import compute_code_digest
from tta_bench.core.dependencies import compute_option_digests
from tta_bench.core.errors import InputError
from tta_bench.core.files import get_cache_directory, hold_lock, slugify
from tta_bench.core.hashing import compute_digest, compute_file_digest
from tta_bench.core.options import build_options, get_changed_options
from tta_bench.core.progress import ProgressCallback
from tta_bench.core.sizes import ImageSize, format_size
from tta_bench.core.tasks import SHADOW_TASK, TaskSpec
from tta_bench.core.tracing import trace_accesses
from tta_bench.data.dataset import Dataset, Sample
from tta_bench.data.leaks import compute_image_hashes
from tta_bench.data.splits import split_holdout
from tta_bench.data.validation import ValidatedSample, compute_data_digest, verify_unchanged
from tta_bench.metrics.definitions import get_metric
from tta_bench.models.checkpoint import read_checkpoint_info, save_checkpoint, serialize_tensors
from tta_bench.models.checkpoint_metadata import FORMAT, CheckpointInfo
from tta_bench.models.detector import Backbone, CustomLossModel, Detector
from tta_bench.training.recipe import Recipe
from tta_bench.training.trainer import Trainer
from tta_bench.training.validation import compute_validation_score

# Raise this with any change to the built-in models or the loop that changes trained weights.
REVISION = 1
HOLDOUT_FRACTION = 0.1


def build_recipe(backbone: Backbone, dataset: Dataset, values: Mapping[str, object]) -> Recipe:
    """Merge the user's `values` over the defaults of the backbone, dataset and task. Raises `InputError` if invalid."""
    get_backbone_recipe = getattr(backbone.factory, "backbone_recipe", None)
    defaults: dict[str, object] = {} if dataset.task.is_binary else {"crop": False}
    defaults |= {**dataset.recipe, **(get_backbone_recipe(dataset) if get_backbone_recipe else {})}
    if backbone.is_trained:
        defaults["epochs"] = 0
    return build_options(Recipe, {**defaults, **values}, "train")


@dataclass(frozen=True)
class TrainingJob:
    """The inputs of one training run. `backbone` and `dataset` are names, and `options` are the backbone's."""

    backbone: str
    options: dict[str, Any]
    size: ImageSize
    recipe: Recipe
    dataset: str
    train: tuple[ValidatedSample, ...]
    val: tuple[ValidatedSample, ...]
    task: TaskSpec = SHADOW_TASK

    def build(self) -> Detector:
        """Build the model with its initial weights. Raises `InputError` as `Backbone.build` does."""
        backbone, recipe = Backbone.from_name(self.backbone), self.recipe
        return backbone.build(self.size, self.options, pretrained=recipe.pretrained, seed=recipe.seed, task=self.task)

    @cached_property
    def path(self) -> Path:
        """The checkpoint's path in the cache. Raises `InputError` for an invalid plugin backbone or weights file."""
        backbone = Backbone.from_name(self.backbone)
        options = get_changed_options(backbone.build_options(self.options))
        plugin_digest = None
        if backbone.is_trained or not backbone.is_built_in:
            plugin_digest = self._check_and_digest_plugin(backbone)
        elif weights := options.get("weights"):
            if not Path(weights).expanduser().is_file():
                raise InputError(f"There is no file {weights}, which {self.backbone}.weights names.")
            options["weights"] = compute_file_digest(Path(weights).expanduser())
        data_digests = (compute_data_digest(self.train), compute_data_digest(self.val))
        settings = (self.backbone, options, self.size, asdict(self.recipe), asdict(self.task))
        key = compute_digest(REVISION, FORMAT, settings, plugin_digest, data_digests)
        stem = f"{slugify(self.backbone)}-{format_size(self.size)}-{key[:16]}"
        return get_cache_directory("models") / f"{stem}.safetensors"

    def _check_and_digest_plugin(self, backbone: Backbone) -> str:
        with trace_accesses(backbone.factory) as trace:
            model = self.build()
            # A plugin may load its weights from anywhere, so they are hashed as built.
            weights_digest = hashlib.sha256(serialize_tensors(model.state_dict(), {})).hexdigest()
            backbone.check_output(model, self.size)  # Traced, because what `forward` reads affects training.
        code_digest = compute_code_digest(backbone.factory).digest
        option_digests = list(compute_option_digests(self.options.values()).values())
        return compute_digest(code_digest, weights_digest, trace.compute_content_digest(), option_digests)

    @property
    def is_done(self) -> bool:
        """Whether the cache holds a readable checkpoint."""
        path = self.path
        try:
            read_checkpoint_info(path)
        except InputError:
            return False
        return True

    @property
    def title(self) -> str:
        """The job's name in progress output."""
        seed = f" (seed {self.recipe.seed})" if self.recipe.seed else ""
        return f"Training {self.backbone} on {self.dataset}{seed}"


def create_training_job(
    backbone_name: str,
    dataset: Dataset,
    train: tuple[ValidatedSample, ...],
    val: tuple[ValidatedSample, ...],
    size: ImageSize | None,
    assignments: Mapping[str, Mapping[str, object]],
) -> TrainingJob:
    """Resolve the recipe and the options of one source model.

    Args:
        backbone_name: A registered or timm name.
        dataset: Gives the task, and the default size and recipe.
        train: The training samples.
        val: The validation samples; may be empty.
        size: The input size in pixels, or None for the dataset's.
        assignments: Option values by owner. Those of "train" and `backbone_name` are used.

    Raises:
        InputError: A name or an option is invalid, or the model needs training and `train` is empty.
    """
    backbone = Backbone.from_name(backbone_name)
    recipe = build_recipe(backbone, dataset, assignments.get("train", {}))
    options = vars(backbone.build_options(assignments.get(backbone_name, {})))
    if not recipe.epochs:
        train = val = ()
    elif not train:
        raise InputError(
            f"{dataset.name} has no train split to train a source model on. Give --train-on DATASET or "
            "--checkpoint FILE, or register a backbone that has its own weights with trained=True."
        )
    return TrainingJob(
        backbone_name, dict(options), size or dataset.size, recipe, dataset.name, train, val, dataset.task
    )


def check_buildable(notify: ProgressCallback, jobs: Sequence[TrainingJob]) -> None:
    """Raise `InputError` for unavailable weights or an unsupported size in any of `jobs`, before the first trains."""
    for job in jobs:
        Backbone.from_name(job.backbone).check_output(job.build(), job.size)


def train_once(notify: ProgressCallback, job: TrainingJob, device: str) -> None:
    """Train `job` on `device` and write `job.path`, unless it exists. Waits for another process that is training it.

    Raises:
        InputError: The model is invalid, training diverged, or a training file changed meanwhile.
        WriteError: The cache directory cannot be locked or written.
    """
    lock_path = job.path.with_suffix(".lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(lock_path, timeout=0))
        except Timeout:
            notify("Another command is training this model. Waiting for it.")
            stack.enter_context(hold_lock(lock_path))
        if not job.is_done:
            with use_device(torch.device(device)):
                model, info = _train_model(job, torch.device(device), notify)
            try:
                verify_unchanged((*job.train, *job.val))
            except InputError:
                _delete_resume_files(job)
                raise
            save_checkpoint(job.path, model, info)
        _delete_resume_files(job)


def _delete_resume_files(job: TrainingJob) -> None:
    for state_path in job.path.parent.glob(f"{job.path.stem}.*.resume"):
        state_path.unlink()


def _train_model(job: TrainingJob, device: torch.device, notify: ProgressCallback) -> tuple[Detector, CheckpointInfo]:
    train, val = ([validated.sample for validated in split] for split in (job.train, job.val))
    model = job.build()
    info = CheckpointInfo(
        job.backbone,
        job.size,
        job.options,
        asdict(job.recipe),
        task=job.task,
        architecture_digest=model.architecture_digest,
    )
    if not job.recipe.epochs:
        return model, info
    candidates = model.network.list_candidates() if isinstance(model.network, CustomLossModel) else ()
    candidate_scores: dict[float, float] = {}
    if len(candidates) > 1 and not val:
        notify("There is no validation split: training first without a tenth of the scenes, to search on them.")
        search_train, holdout = split_holdout(train, HOLDOUT_FRACTION)
        search_trainer = Trainer(job.build(), job.recipe, job.size, device)
        search_trainer.fit(search_train, holdout, job.path.with_suffix(".search.resume"), notify)
        candidate_scores = _score_candidates(search_trainer, candidates, holdout)
    trainer = Trainer(model, job.recipe, job.size, device)
    history = trainer.fit(train, val, job.path.with_suffix(".final.resume"), notify)
    if len(candidates) > 1 and val:
        candidate_scores = _score_candidates(trainer, candidates, val)
    metric = get_metric(None, job.task)
    best_candidate = min(candidates, key=lambda value: metric.to_loss(candidate_scores.get(value, 0.0)), default=None)
    if best_candidate is not None and isinstance(model.network, CustomLossModel):
        model.network.select_candidate(best_candidate)
        if candidate_scores:
            score = candidate_scores[best_candidate]
            notify(f"Chose {best_candidate:g} for inference: held-out {metric.short_title} {score:.2f}.")
    return model, replace(
        info,
        data={"name": job.dataset, "images": len(train), "digest": compute_data_digest(job.train)},
        training_image_hashes=compute_image_hashes(job.train),
        validation_image_hashes=compute_image_hashes(job.val) if candidate_scores else [],
        history=history,
        candidate_scores=list(candidate_scores.items()),
        selected_candidate=best_candidate,
    )


def _score_candidates(trainer: Trainer, candidates: Sequence[float], holdout: Sequence[Sample]) -> dict[float, float]:
    network = trainer.model.network
    assert isinstance(network, CustomLossModel)
    scores = {}
    for candidate in candidates:
        network.select_candidate(candidate)
        scores[candidate] = compute_validation_score(trainer.model, holdout, trainer.size, trainer.device)
        if math.isnan(scores[candidate]):
            title = get_metric(None, trainer.model.task).short_title
            raise InputError(f"The held-out masks lack a class, so their {title} is undefined. Add a `val` split.")
    return scores
