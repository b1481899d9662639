"""Resolves each dataset of a grid to the images to score and the source models, checked before any long work."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path

from tta_bench.adaptation.adapter import overrides_hook
from tta_bench.config.assignments import Assignments
from tta_bench.config.files import GridConfig
from tta_bench.config.settings import Settings
from tta_bench.core.code_digest import compute_code_digest
from tta_bench.core.errors import InputError
from tta_bench.core.hashing import compute_digest, compute_file_digest
from tta_bench.core.options import expand_swept_options, format_options, get_changed_options
from tta_bench.core.protocols import ProtocolSpec
from tta_bench.core.registry import METHODS
from tta_bench.core.sizes import ImageSize
from tta_bench.core.tasks import TaskSpec
from tta_bench.data.dataset import Dataset, Sample
from tta_bench.data.leaks import check_checkpoint_leaks, check_split_leaks, select_seen_samples
from tta_bench.data.splits import split_holdout
from tta_bench.data.validation import ValidatedSample, compute_data_digest, validate_samples
from tta_bench.models.checkpoint import check_checkpoint_output, check_checkpoint_task, read_checkpoint_info
from tta_bench.models.detector import Backbone
from tta_bench.store.context import DomainData
from tta_bench.sweep.domains import split_domain_grid
from tta_bench.sweep.precheck import check_same_classes
from tta_bench.training.job import HOLDOUT_FRACTION, TrainingJob, build_recipe, create_training_job
from tta_bench.training.recipe import Recipe

type Samples = tuple[ValidatedSample, ...]


@dataclass(frozen=True)
class ModelSource:
    """A source model: the user's checkpoint, or one that `job` trains into the cache."""

    backbone: str
    label: str
    size: ImageSize
    path: Path
    origin_path: str | None  # the user's checkpoint or the training dataset's directory, for `Context.model_path`
    source_images: Samples  # what it was trained on, or what --train-on names
    job: TrainingJob | None = None
    assignments: Assignments = field(default_factory=dict)  # one value of each swept option of `job`
    train_seed: int | None = None
    training_digest: str | None = None  # see `Context.training_digest`

    def compute_digests(self) -> tuple[str, str]:
        """Return the digests of the file, and of the file with a plugin's code. Placeholders until it is trained."""
        backbone = Backbone.from_name(self.backbone)
        file_digest = compute_file_digest(self.path) if self.path.exists() else str(self.path)
        code_digest = None if backbone.is_built_in else compute_code_digest(backbone.factory).digest
        return file_digest, compute_digest(file_digest, code_digest)


@dataclass(frozen=True)
class ScoredSplit:
    """The images that are scored of one dataset's split."""

    dataset: Dataset
    split: str
    images: Samples

    @cached_property
    def data(self) -> DomainData:
        """The counts, digest and path that a context stores."""
        total_count, digest = len(self.dataset.splits[self.split]), compute_data_digest(self.images)
        return DomainData(len(self.images), total_count, digest, _find_dataset_directory(self.dataset))

    @property
    def is_official(self) -> bool | None:
        """Whether it is a whole published split, or None for a dataset that has none."""
        return _is_official_split(self.dataset, self.split, len(self.images))


@dataclass(frozen=True)
class Inputs:
    """One dataset of a grid, with the grid's domains, and one source model."""

    grid: GridConfig
    dataset_argument: str  # the dataset as the user named it
    dataset: str
    dataset_path: str | None
    task: TaskSpec
    own_split: ScoredSplit | None  # None if only the domains are scored
    domains: tuple[ScoredSplit, ...]
    model: ModelSource
    is_official_training_split: bool

    def list_scored_splits(self, protocol: ProtocolSpec) -> tuple[ScoredSplit, ...]:
        """List the domains, then the dataset's own split if `protocol` scores it."""
        if self.own_split and (protocol.chains_shifts or not self.domains):
            return (*self.domains, self.own_split)
        return self.domains


class InputResolver:
    """Validates each file once, however many grids name it."""

    def __init__(self) -> None:
        self._validated: dict[tuple[Sample, ...], Samples] = {}

    def _validate_split(self, dataset: Dataset | None, split: str, limit: int | None = None) -> Samples:
        samples = tuple(dataset.splits.get(split, ())[:limit]) if dataset else ()
        if samples not in self._validated:
            self._validated[samples] = validate_samples(samples)
        return self._validated[samples]

    def resolve_inputs(self, grid: GridConfig) -> Iterator[Inputs]:
        """Yield each pair of a dataset and a source model in `grid`.

        Raises:
            InputError: A split is missing, a file is invalid, or an image to score was used for training.
        """
        for resolved_grid in split_domain_grid(grid):
            is_train_on_inferred = resolved_grid.settings.train_on != grid.settings.train_on
            for argument in resolved_grid.settings.effective_datasets:
                for inputs in self._resolve_dataset_inputs(resolved_grid, str(argument)):
                    # With given weights, an inferred `train_on` may be a target domain.
                    if is_train_on_inferred and not _has_seen_source_images(inputs.model):
                        inputs = replace(inputs, model=replace(inputs.model, source_images=()))
                    yield inputs

    def _resolve_scored_split(self, settings: Settings, dataset: Dataset, argument: str | Path) -> ScoredSplit:
        if settings.split not in dataset.splits:
            splits = ", ".join(dataset.splits)
            raise InputError(f"{argument} has no {settings.split} split, only {splits}. Add one, or give --split val.")
        return ScoredSplit(dataset, settings.split, self._validate_split(dataset, settings.split, settings.limit))

    def _check_leaks(self, splits: Sequence[ScoredSplit], training_dataset: Dataset | None, val: Samples) -> None:
        """Check each scored split against the model's training and `val` images, and a val split against all tests."""
        train = self._validate_split(training_dataset, "train")
        is_official_training = bool(training_dataset and training_dataset.official_counts)
        for scored in splits:
            official = is_official_training and bool(scored.dataset.official_counts)
            check_split_leaks({"train": train, scored.split: scored.images}, official=official)
            if scored.split == "test":
                check_split_leaks({"val": val, "test": scored.images}, official=False)
                continue
            for other in splits:
                test = self._validate_split(other.dataset, "test")
                check_split_leaks({"val": scored.images, "test": test}, official=official)

    def _resolve_dataset_inputs(self, grid: GridConfig, argument: str) -> Iterator[Inputs]:
        settings = grid.settings
        dataset, training_dataset = select_datasets(grid, argument)
        own_split = None
        if not settings.domains or any(protocol.chains_shifts for protocol in settings.protocol_specs):
            own_split = self._resolve_scored_split(settings, dataset, argument)
        domains = tuple(
            self._resolve_scored_split(settings, select_datasets(grid, str(name))[0], name) for name in settings.domains
        )
        splits = [*domains, *([own_split] if own_split else [])]
        train = self._validate_split(training_dataset, "train")
        val = () if settings.checkpoint else self._validate_split(training_dataset or dataset, "val")
        self._check_leaks(splits, training_dataset, val)
        if settings.checkpoint:
            models = _resolve_checkpoints(settings, train, splits)
        else:
            check_same_classes(training_dataset or dataset, dataset)
            models = _resolve_trained_models(settings, training_dataset or dataset, train, val)
        for model in models:
            yield Inputs(
                grid=grid,
                dataset_argument=argument,
                dataset=dataset.name,
                dataset_path=_find_dataset_directory(dataset),
                task=dataset.task,
                own_split=own_split,
                domains=domains,
                model=model,
                is_official_training_split=bool(
                    training_dataset and _is_official_split(training_dataset, "train", len(train))
                ),
            )


def needs_source_images(method: str) -> bool:
    """Return whether a registered method defines `prepare`."""
    return overrides_hook(METHODS.get(method), "prepare")


def _has_seen_source_images(model: ModelSource) -> bool:
    """Return whether `model` is known to be trained on any of its `source_images`."""
    if model.job or not model.source_images:
        return bool(model.job and model.job.train)
    return bool(select_seen_samples(model.source_images, read_checkpoint_info(model.path).training_image_hashes))


def _is_official_split(dataset: Dataset, split: str, image_count: int) -> bool | None:
    return image_count in dataset.official_counts.get(split, ()) if dataset.official_counts else None


def _find_dataset_directory(dataset: Dataset) -> str | None:
    """Return the directory that holds all files of a dataset, which tells datasets with one name apart."""
    samples = [sample for split in dataset.splits.values() for sample in split]
    directories = {path.parent for sample in samples for path in (sample.image, sample.mask)}
    if not directories:
        return None
    common = Path(os.path.commonpath([directory.absolute() for directory in directories]))
    # Prefer the directory that names the dataset, so that adding a split does not change the result.
    named = next((directory for directory in (common, *common.parents) if directory.name == dataset.name), common)
    return named.resolve().as_posix()


def uses_training_dataset(settings: Settings) -> bool:
    """Return whether a source model is trained, or `--train-on` names its dataset. Otherwise that may be unknown."""
    trains_backbone = not settings.checkpoint and not all(
        Backbone.from_name(name).is_trained for name in settings.effective_backbones
    )
    return bool(trains_backbone or settings.train_on or "train" in settings.set)


def select_datasets(grid: GridConfig, argument: str) -> tuple[Dataset, Dataset | None]:
    """Return the dataset to score, with a val split if that is scored, and the one whose training split is needed."""
    settings = grid.settings
    dataset = grid.get_dataset(argument)
    needs_holdout = settings.split == "val" and "val" not in dataset.splits
    if not (needs_holdout or uses_training_dataset(settings)):
        # The dataset's own training images may be the ones that a checkpoint saw.
        return dataset, dataset if any(map(needs_source_images, settings.methods)) else None
    training_name = settings.train_on or dataset.train_on
    training_dataset = grid.get_dataset(training_name) if training_name else dataset
    if settings.train_on and "train" not in training_dataset.splits:
        raise InputError(f"--train-on {settings.train_on} has no train split.")
    if needs_holdout and (training_dataset == dataset or "train" not in dataset.splits):
        return (_add_val_split(training_dataset),) * 2
    return _add_val_split(dataset) if needs_holdout else dataset, training_dataset


def _add_val_split(dataset: Dataset) -> Dataset:
    if "val" in dataset.splits:
        return dataset
    if "train" not in dataset.splits:
        raise InputError(
            f"{dataset.name} has no val split, and no train split to hold one out of. Add one, or give --train-on."
        )
    train, val = split_holdout(dataset.splits["train"], HOLDOUT_FRACTION)
    return replace(dataset, splits={**dataset.splits, "train": train, "val": val})


def _resolve_trained_models(
    settings: Settings, dataset: Dataset, train: Samples, val: Samples
) -> Iterator[ModelSource]:
    backbones = {name: Backbone.from_name(name) for name in settings.effective_backbones}
    recipes = expand_swept_options(Recipe, settings.set.get("train", {}), "train")
    models: list[ModelSource] = []
    for name, backbone in backbones.items():
        option_sets = expand_swept_options(backbone.schema, settings.set.get(name, {}), name)
        for recipe, options in product(recipes, option_sets):
            assignments = {"train": recipe, name: options}
            job = create_training_job(name, dataset, train, val, settings.size, assignments)
            label, origin_path = _describe_trained_model(job, dataset)
            source_images = train if settings.train_on else job.train
            model = ModelSource(name, label, job.size, job.path, origin_path, source_images, job, assignments)
            models += [model] if backbone.is_trained and not job.recipe.epochs else _expand_seeds(model, job, settings)
    if settings.train_seeds and all(model.train_seed is None for model in models):
        raise InputError(
            f"--train-seeds has nothing to train: {', '.join(backbones)} has its own weights. "
            "Leave it out, or fine-tune with --set train.epochs=N."
        )
    yield from models


def _describe_trained_model(job: TrainingJob, dataset: Dataset) -> tuple[str, str | None]:
    """Return the model's label, and the directory of the dataset that trains it."""
    backbone = Backbone.from_name(job.backbone)
    default_recipe = vars(build_recipe(backbone, dataset, {}))
    changes = {key: value for key, value in vars(job.recipe).items() if value != default_recipe[key]}
    changes |= get_changed_options(backbone.build_options(job.options))
    suffix = f" ({format_options(changes)})" if changes else ""
    if job.recipe.epochs:
        return f"trained on {dataset.name}{suffix}", _find_dataset_directory(dataset)
    return ("its own weights" if backbone.is_trained else "untrained") + suffix, None


def _expand_seeds(model: ModelSource, job: TrainingJob, settings: Settings) -> Iterator[ModelSource]:
    """Yield `model` once per training seed. Its label, which does not name those seeds, is shared."""
    # The cache key of the job without --train-seeds covers all that the seeds have in common.
    training_digest = compute_digest(job.path.name)
    for seed in settings.train_seeds or [job.recipe.seed]:
        seeded = job if seed == job.recipe.seed else replace(job, recipe=replace(job.recipe, seed=seed))
        yield replace(model, path=seeded.path, job=seeded, train_seed=seed, training_digest=training_digest)


def _resolve_checkpoints(settings: Settings, train: Samples, splits: Sequence[ScoredSplit]) -> Iterator[ModelSource]:
    infos = {path.absolute(): read_checkpoint_info(path) for path in settings.checkpoint}
    backbones = {info.backbone for info in infos.values()}
    if settings.backbones and backbones != set(settings.backbones):
        raise InputError(
            f"--checkpoint holds {', '.join(sorted(backbones))}. Leave out --backbones: a checkpoint names its own."
        )
    for path, info in infos.items():
        check_checkpoint_output(path, settings.size)
        seen_hashes = [*info.training_image_hashes, *(info.validation_image_hashes if settings.split == "test" else ())]
        for scored in splits:
            check_checkpoint_task(info, scored.dataset.task, path)
            check_checkpoint_leaks(path, seen_hashes, scored.dataset, scored.split, scored.images)
        source_images = train if settings.train_on else select_seen_samples(train, info.training_image_hashes)
        # With its directory, since many are called model.safetensors.
        label = f"{path.resolve().parent.name}/{path.name}"
        yield ModelSource(
            info.backbone, label, settings.size or info.size, path, path.resolve().as_posix(), source_images
        )
