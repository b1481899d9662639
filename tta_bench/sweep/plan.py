"""Expands validated inputs into cells, each identified by a digest of all that decides its numbers."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, product
from pathlib import Path
from typing import Any

from tta_bench.adaptation.adapter import Adapter, takes_steps
from tta_bench.adaptation.method_options import build_method_options
from tta_bench.config.files import GridConfig
from tta_bench.config.settings import Settings
from tta_bench.core.code_digest import CodeDigest, compute_code_digest
from tta_bench.core.hashing import compute_digest
from tta_bench.core.options import NoOptions, expand_swept_options, get_changed_options
from tta_bench.core.registry import METHODS
from tta_bench.core.text import get_summary_line
from tta_bench.data.dataset import Sample
from tta_bench.data.validation import ValidatedSample
from tta_bench.store.context import Context, qualify_duplicate_names
from tta_bench.store.schema import CellSpec
from tta_bench.sweep.inputs import InputResolver, Inputs, Samples, ScoredSplit, needs_source_images
from tta_bench.sweep.provenance import create_paper_link, format_repeat_command

logger = logging.getLogger("tta_bench")

# Raise this with any change to the protocols, the built-in models, the shifts or the scoring that changes a number.
REVISION = 1


@dataclass(frozen=True)
class Method:
    """A registered method with its options, or its zero-learning-rate control."""

    name: str
    options: Any
    code: CodeDigest
    is_control: bool = False
    assignments: Mapping[str, object] = field(default_factory=dict)  # one value of each option that --set gives

    @property
    def adapter(self) -> type[Adapter]:
        """The registered class."""
        return METHODS.get(self.name)

    @property
    def running_options(self) -> Any:
        """The options that the adapter receives."""
        return replace(self.options, lr=0.0) if self.is_control else self.options


@dataclass(frozen=True)
class Cell:
    """A cell's stored description, with the inputs that a worker needs to run it."""

    spec: CellSpec
    method: Method
    checkpoint: Path
    checkpoint_digest: str
    stage_images: tuple[Samples, ...]  # one tuple per stage of the context
    source_samples: tuple[ValidatedSample, ...]  # for a method that needs source images
    dataset_labels: tuple[str, ...] = ()  # of its dataset or its domains, unambiguous in this sweep
    swept_settings: tuple[str, ...] = ()  # the other values that tell it apart in this sweep, such as "batch 8"

    @property
    def source_images(self) -> list[Path]:
        """The files of `source_samples`."""
        return [validated.sample.image for validated in self.source_samples]

    @property
    def images(self) -> tuple[ValidatedSample, ...]:
        """The distinct images of all stages."""
        return tuple(dict.fromkeys(chain.from_iterable(self.stage_images)))

    @property
    def samples(self) -> list[Sample]:
        """The distinct samples of all stages."""
        return [validated.sample for validated in self.images]

    @property
    def stage_samples(self) -> list[list[Sample]]:
        """The samples to score in each of `context.stages`."""
        return [[validated.sample for validated in images] for images in self.stage_images]

    @property
    def title(self) -> str:
        """The cell's name in progress lines."""
        spec, context = self.spec, self.spec.context
        separator = " + " if context.protocol_spec.mixes_stages else " > "
        parts = [f"{spec.label} on {separator.join(self.dataset_labels)}"]
        if context.shifts != ("none",):
            parts.append(separator.join(context.shifts))
        parts += [context.backbone, context.protocol, *self.swept_settings]
        if context.rounds > 1:
            parts.append(f"{context.rounds} rounds")
        if spec.epochs and not context.protocol_spec.has_nested_epochs:
            parts.append(f"{spec.epochs} epochs")
        if spec.seed:
            parts.append(f"seed {spec.seed}")
        return ", ".join(parts)


class Plan:
    """The cells of a sweep. Construction validates every input, and raises `InputError` for an invalid one.

    Attributes:
        pending_training_jobs: The training jobs whose checkpoints were not cached at construction.
    """

    def __init__(self, grids: Sequence[GridConfig]) -> None:
        resolver, code_digests = InputResolver(), dict[str, CodeDigest]()
        self._entries: list[tuple[Inputs, list[Method]]] = []
        for grid in grids:
            methods = _resolve_methods(grid.settings, code_digests)
            self._entries += [(inputs, methods) for inputs in resolver.resolve_inputs(grid)]
        self.models = {inputs.model.path: inputs.model for inputs, _ in self._entries}
        self.pending_training_jobs = [
            model.job for model in self.models.values() if model.job and not model.job.is_done
        ]

    def list_cells(self) -> list[Cell]:
        """List the distinct cells. Their keys are final only once the source models are trained."""
        digests = {path: model.compute_digests() for path, model in self.models.items()}
        cells: dict[str, Cell] = {}
        for inputs, methods in self._entries:
            for cell in _expand_cells(inputs, methods, *digests[inputs.model.path]):
                if (first := cells.setdefault(cell.spec.key, cell)) is not cell:
                    epochs = tuple(sorted({*first.spec.requested_epochs, *cell.spec.requested_epochs}))
                    cells[cell.spec.key] = replace(first, spec=replace(first.spec, requested_epochs=epochs))
        contexts = qualify_duplicate_names([cell.spec.context for cell in cells.values()])
        return [
            replace(cell, dataset_labels=context.domains or (context.dataset,), swept_settings=swept)
            for cell, context, swept in zip(cells.values(), contexts, _describe_swept_settings(contexts), strict=True)
        ]


def _describe_swept_settings(contexts: Sequence[Context]) -> list[tuple[str, ...]]:
    """Name each context's model, batch size and training seed, where those vary for its data, backbone and protocol."""
    descriptions = [(item.model, f"batch {item.batch_size}", f"training seed {item.train_seed}") for item in contexts]
    scopes = [(item.domains or item.dataset, item.backbone, item.protocol) for item in contexts]
    values = defaultdict(set)
    for scope, texts in zip(scopes, descriptions, strict=True):
        for index, text in enumerate(texts):
            values[scope, index].add(text)
    return [
        tuple(text for index, text in enumerate(texts) if len(values[scope, index]) > 1)
        for scope, texts in zip(scopes, descriptions, strict=True)
    ]


def select_shard(cells: Sequence[Cell], settings: Settings) -> Sequence[Cell]:
    """Select the cells of `settings.shard`, round-robin by method, so that the costly ones are spread evenly."""
    shard_index, shard_count = settings.shard_position
    indices = sorted(range(len(cells)), key=lambda index: cells[index].method.name)
    return [cells[index] for index in sorted(indices[shard_index - 1 :: shard_count])]


def _resolve_methods(settings: Settings, code_digests: dict[str, CodeDigest]) -> list[Method]:
    """Return `source`, each variant of the requested methods, and their controls. `code_digests` is a cache."""
    methods = []
    for name in dict.fromkeys(["source", *settings.methods, *(["views"] if settings.controls else [])]):
        variants = expand_method_options(name, settings.set.get(name, {}))
        adapter = METHODS.get(name)
        if name not in code_digests:
            code_digests[name] = compute_code_digest(adapter)
        for values, options in variants:
            methods.append(Method(name, options, code_digests[name], assignments=values))
            if settings.controls and getattr(options, "lr", None):
                methods.append(replace(methods[-1], is_control=True))
        if settings.controls and "lr" not in asdict(methods[-1].options) and takes_steps(adapter):
            logger.warning(f"{name} gets no zero-learning-rate control: it has no option named lr.")
    return methods


def expand_method_options(name: str, values: Mapping[str, object]) -> list[tuple[dict[str, object], Any]]:
    """Return each combination of a method's swept `values`, with its `Options`. Raises `InputError` if invalid."""
    schema = getattr(METHODS.get(name), "Options", NoOptions)  # `build_method_options` refuses what is no Adapter
    return [(variant, build_method_options(name, variant)) for variant in expand_swept_options(schema, values, name)]


def _describe_data(splits: Sequence[ScoredSplit], settings: Settings) -> dict[str, Any]:
    """Return the fields of `Context` that describe the scored images."""
    distinct = {scored.data.data_digest: scored.data for scored in splits}.values()
    image_count, total_count = sum(data.images for data in distinct), sum(data.total_images for data in distinct)
    digests, official = [scored.data.data_digest for scored in splits], {scored.is_official for scored in splits}
    return {
        "images": image_count,
        "total_images": total_count,
        "limit": settings.limit if image_count < total_count else None,
        "official": False if False in official else None if None in official else True,
        "data_digest": compute_digest(digests) if settings.domains else digests[0],
        "domain_data": tuple(scored.data for scored in splits) if settings.domains else (),
    }


def _expand_contexts(inputs: Inputs, model_digest: str) -> Iterator[Context]:
    settings, model = inputs.grid.settings, inputs.model
    for protocol in settings.protocol_specs:
        streams = [tuple(settings.shifts)] if protocol.has_stages else [(shift,) for shift in settings.shifts]
        for shifts, batch_size in product(streams, settings.get_batch_sizes(protocol)):
            yield Context(
                dataset=inputs.dataset,
                shifts=shifts,
                backbone=model.backbone,
                model=model.label,
                model_digest=model_digest,
                size=model.size,
                protocol=protocol.name,
                batch_size=batch_size,
                revision=REVISION,
                dataset_path=inputs.dataset_path,
                model_path=model.origin_path,
                task=inputs.task,
                domains=tuple(scored.dataset.name for scored in inputs.domains),
                rounds=settings.rounds if protocol.chains_shifts else 1,
                train_seed=model.train_seed,
                training_digest=model.training_digest,
                **_describe_data(inputs.list_scored_splits(protocol), settings),
                **settings.get_context_values(),
            )


def _list_stage_images(inputs: Inputs, context: Context) -> tuple[Samples, ...]:
    """List the images of each of `context.stages`."""
    splits = inputs.list_scored_splits(context.protocol_spec)
    adapted = [scored.images for scored in inputs.domains or splits for _ in context.shifts] * context.rounds
    return (*adapted, splits[-1].images) if context.protocol_spec.chains_shifts else tuple(adapted)


def _expand_cells(
    inputs: Inputs, methods: Sequence[Method], checkpoint_digest: str, model_digest: str
) -> Iterator[Cell]:
    settings = inputs.grid.settings
    for context, seed, method in product(_expand_contexts(inputs, model_digest), settings.seeds, methods):
        source = inputs.model.source_images if needs_source_images(method.name) else ()
        source_digests = [(validated.sample.name, validated.image_digest) for validated in source]
        changed_options = get_changed_options(method.options)
        for requested_epochs in _group_epoch_counts(settings.epochs, context, method):
            spec = CellSpec(
                context=context,
                method=f"{method.name}-lr0" if method.is_control else method.name,
                options=asdict(method.running_options),
                changed_options=tuple(name for name in changed_options if not (method.is_control and name == "lr")),
                method_digest=compute_digest(method.code.digest, source_digests),
                seed=seed,
                epochs=requested_epochs[-1],
                requested_epochs=requested_epochs,
                control_of=method.name if method.is_control else None,
                citation=method.adapter.citation,
                code_digest=method.code.digest,
                summary=get_summary_line(method.adapter),
            )
            command = format_repeat_command(inputs, spec, method.assignments)
            spec = replace(spec, command=command, paper=create_paper_link(inputs, spec))
            yield Cell(spec, method, inputs.model.path, checkpoint_digest, _list_stage_images(inputs, context), source)


def _group_epoch_counts(epochs: Sequence[int], context: Context, method: Method) -> list[tuple[int, ...]]:
    """Return the ascending epoch counts of each cell."""
    if method.name == "source":
        return [(0,)]
    counts = tuple(sorted(epochs))
    return [counts] if context.protocol_spec.has_nested_epochs else [(count,) for count in counts]
