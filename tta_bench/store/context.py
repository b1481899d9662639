"""The settings and inputs that comparable cells share."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

from tta_bench.core.hashing import compute_digest
from tta_bench.core.protocols import PROTOCOLS, ProtocolSpec
from tta_bench.core.sizes import ImageSize
from tta_bench.core.tasks import SHADOW_TASK, TaskSpec


@dataclass(frozen=True)
class StageSpec:
    """One dataset under one shift, which is scored on its own.

    Attributes:
        dataset: The dataset's label.
        shift: The shift, or `none`.
        round: The pass over the domains and shifts, counted from 1. The unadapted last stage is in the last round.
        is_adapted: False for the source dataset's clean images that end a continual cell.
        images: The number of images.
        total_images: That number before --limit, or None if it was not recorded.
    """

    dataset: str
    shift: str
    round: int
    is_adapted: bool
    images: int
    total_images: int | None


@dataclass(frozen=True)
class DomainData:
    """The scored split of one dataset under `--domains`."""

    images: int
    total_images: int  # before --limit
    data_digest: str
    path: str | None = None  # the dataset's directory


@dataclass(frozen=True)
class Context:
    """All that two cells must share for their numbers to be compared.

    With `domains`, `dataset` is the source dataset, and `images`, `total_images` and `data_digest` cover all distinct
    datasets that are scored. `stages` has each stage's own counts.
    """

    dataset: str
    split: str
    images: int
    data_digest: str
    shifts: tuple[str, ...]  # one, unless the protocol has stages
    backbone: str
    model: str  # the checkpoint's file name, or what a cached model was trained on and its changed options
    model_digest: str
    size: ImageSize
    protocol: str
    batch_size: int
    precision: str = "fp32"
    crf: bool = False
    threshold: float = 0.5
    score_size: ImageSize | None = None  # None scores at each mask's own size
    official: bool | None = None  # None for a dataset that has no official split
    limit: int | None = None  # set where --limit left images out
    revision: int = 1  # of the engine's arithmetic
    # Identity settings that have no field above: JSON values by name, only where they differ from their defaults.
    extra_settings: dict[str, Any] = field(default_factory=dict, hash=False)
    # The next three are outside `key`, and None in cells that did not record them.
    total_images: int | None = None  # of the whole split, before --limit
    dataset_path: str | None = None  # the dataset's directory
    model_path: str | None = None  # the checkpoint file, or the directory of the training dataset
    task: TaskSpec = SHADOW_TASK  # enters `key` through `data_digest`
    predict: Literal["after", "before"] = "after"  # whether a batch is scored after or before its update
    domains: tuple[str, ...] = ()  # the labels of --domains
    domain_data: tuple[DomainData, ...] = ()  # one per domain, then the source dataset's if that ends the cell
    rounds: int = 1
    # The next two enter `key` through `model_digest`. They are None for given weights, and in format 1.
    train_seed: int | None = None
    training_digest: str | None = None  # shared by the models that --train-seeds gives for one recipe and dataset

    @property
    def protocol_spec(self) -> ProtocolSpec:
        """The properties of `protocol`."""
        return PROTOCOLS[self.protocol]

    @cached_property
    def stages(self) -> tuple[StageSpec, ...]:
        """The stages that `Records.stages` indexes: by round, then by domain, then by shift."""
        counts: list[tuple[int, int | None]] = [(data.images, data.total_images) for data in self.domain_data]
        counts = counts or [(self.images, self.total_images)]
        datasets = zip(self.domains or (self.dataset,), counts, strict=False)
        stages = [
            StageSpec(dataset, shift, round_number, True, *image_counts)
            for round_number, (dataset, image_counts), shift in product(
                range(1, self.rounds + 1), datasets, self.shifts
            )
        ]
        if self.protocol_spec.chains_shifts:
            stages.append(StageSpec(self.dataset, "none", self.rounds, False, *counts[-1]))
        return tuple(stages)

    @property
    def _settings(self) -> tuple[object, ...]:
        # Stored keys depend on this order, and on later settings adding nothing at their defaults.
        scoring = (self.precision, self.crf, self.threshold, self.score_size)
        extra: tuple[object, ...] = (compute_digest(self.extra_settings),) if self.extra_settings else ()
        if (self.predict, self.rounds) != ("after", 1):
            extra += (self.predict, self.rounds)
        return (self.split, self.shifts, self.size, self.protocol, self.batch_size, *scoring, *extra)

    @cached_property
    def key(self) -> str:
        """A digest of contents and settings, without names: moving or renaming an input does not change it."""
        return compute_digest(self.data_digest, self.model_digest, self.revision, self.images, self._settings)

    @property
    def labels(self) -> tuple[object, ...]:
        """Names and settings, without contents: editing an input does not change them."""
        return (*self.comparison_labels, self.train_seed or 0)

    @property
    def comparison_labels(self) -> tuple[object, ...]:
        """`labels` without the training seed."""
        return (self.dataset, self.domains, self.backbone, self.model, self.limit, *self._settings)

    @cached_property
    def comparison_key(self) -> str:
        """A digest that is equal for contexts that differ only in the training seed, and so in `model_digest`."""
        model_digest = self.training_digest or self.model_digest
        return compute_digest(self.data_digest, model_digest, self.revision, self.images, self.comparison_labels)


def qualify_duplicate_names(contexts: Sequence[Context]) -> list[Context]:
    """Give distinct labels to datasets, and to source models, that share a name but neither path nor contents.

    An input that was edited in place, or only moved, keeps its label.

    Args:
        contexts: Ordered from the newest request to the oldest.

    Returns:
        The contexts in the same order, with `dataset` such as `siteA/test` in place of `test` where needed.
    """
    dataset_suffixes = _find_distinguishing_suffixes(
        [
            _InputRef(*dataset, (context.split, context.limit))
            for context in contexts
            for dataset in _list_datasets(context)
        ]
    )
    qualified = []
    for context in contexts:
        dataset, *domains = [_qualify_label(name, next(dataset_suffixes)) for name, _, _ in _list_datasets(context)]
        qualified.append(replace(context, dataset=dataset, domains=tuple(domains)))
    model_suffixes = _find_distinguishing_suffixes(
        [
            _InputRef(
                (context.dataset, context.backbone, context.model),
                context.training_digest or context.model_digest,
                context.model_path,
                (context.split, context.size),
            )
            for context in qualified
        ]
    )
    return [replace(context, model=_qualify_label(context.model, next(model_suffixes))) for context in qualified]


class _InputRef(NamedTuple):
    """One use of a dataset or a source model. `scope` holds the settings that change its digest."""

    name: Hashable
    digest: str
    path: str | None
    scope: Hashable


def _list_datasets(context: Context) -> list[tuple[str, str, str | None]]:
    """List the name, digest and path of the context's dataset, then of each domain."""
    has_source_data = len(context.domain_data) > len(context.domains)
    digest = context.domain_data[-1].data_digest if has_source_data else context.data_digest
    domains = zip(context.domains, context.domain_data, strict=False)
    return [
        (context.dataset, digest, context.dataset_path),
        *((name, data.data_digest, data.path) for name, data in domains),
    ]


def _qualify_label(label: str, path_suffix: str | None) -> str:
    if not path_suffix:
        return label
    return path_suffix if f"/{path_suffix}".endswith(f"/{label}") else f"{label} ({path_suffix})"


def _find_distinguishing_suffixes(inputs: Sequence[_InputRef]) -> Iterator[str | None]:
    """Yield the end of each input's path, or None where its name is unambiguous. `inputs` is newest first."""
    # Equal contents are one input, at the path where it was last seen.
    latest_paths = {(name, digest): path for name, digest, path, _ in reversed(inputs) if path}
    paths_by_scope = defaultdict(set)
    paths_by_name = defaultdict(set)
    for name, digest, _, scope in inputs:
        if path := latest_paths.get((name, digest)):
            paths_by_scope[name, scope].add(path)
            paths_by_name[name].add(path)
    ambiguous_names = {name for (name, _), paths in paths_by_scope.items() if len(paths) > 1}
    for name, digest, _, _ in inputs:
        path = latest_paths.get((name, digest))
        yield _find_unique_suffix(path, paths_by_name[name]) if path and name in ambiguous_names else None


def _find_unique_suffix(path: str, paths: Collection[str]) -> str:
    parts = PurePosixPath(path).parts
    other_parts = [PurePosixPath(other).parts for other in paths if other != path]
    for length in range(2, len(parts)):
        if all(other[-length:] != parts[-length:] for other in other_parts):
            return "/".join(parts[-length:])
    return path
