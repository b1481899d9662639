"""The dataclasses of stored results. `codec` maps them to stored keys, and docs/formats.md describes the files."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tta_bench.core.dependencies import Dependency
from tta_bench.core.hashing import compute_digest
from tta_bench.core.options import format_options
from tta_bench.metrics.binary import threshold_histograms
from tta_bench.store.context import Context

Status = Literal["done", "not applicable", "failed", "missing", "damaged"]


@dataclass(frozen=True)
class PaperLink:
    """Links a cell that a preset planned to rows of the published figures."""

    preset: str
    paper: str
    dataset: str
    backbone: str
    method: str | None  # the published row that corresponds to this cell, if any
    departures: tuple[str, ...]  # why the cell is not comparable with the paper; empty when it is
    epochs: tuple[int, ...]  # the counts that the preset requested


@dataclass(frozen=True)
class CellSpec:
    """One method with its options, seed and epoch count in one context, and how it was requested."""

    context: Context
    method: str  # a zero-learning-rate control is named METHOD-lr0
    options: dict[str, Any]
    changed_options: tuple[str, ...]  # the options that differ from the method's defaults
    method_digest: str  # of its code, and of any source images that it is given
    seed: int
    epochs: int  # how many are run; 0 for `source`
    requested_epochs: tuple[int, ...]
    control_of: str | None = None  # a control serves every learning rate, so `changed_options` leaves out lr
    requested_at: float = 0.0  # the latest request, in seconds since 1970
    command: str = ""
    citation: str = ""
    paper: PaperLink | None = None
    code_digest: str = ""
    summary: str = ""  # the first line of the method's docstring; empty in format 1
    # The next two are not stored. `mark_outdated` sets them.
    outdated: bool = False  # the method has since run as another `version`
    dependency_digest: str = ""  # set where the dependencies conflict with those of a newer cell

    @property
    def method_name(self) -> str:
        """The name under which the method is registered."""
        return self.control_of or self.method

    @cached_property
    def family(self) -> str:
        """A digest that is shared by cells that differ only in how many nested epochs they hold."""
        epochs = None if self.context.protocol_spec.has_nested_epochs else self.epochs
        return compute_digest(self.context.key, self.method, self.options, self.method_digest, self.seed, epochs)

    @cached_property
    def key(self) -> str:
        """The digest that identifies the cell."""
        return compute_digest(self.family, self.epochs)

    @property
    def version(self) -> str:
        """A short digest that distinguishes cells whose code, source images, defaults or dependencies differ."""
        return compute_digest(self.method_digest, self.options, *filter(None, [self.dependency_digest]))[:6]

    @property
    def variant(self) -> str:
        """The changed options, and the version of an outdated cell, as text."""
        parts = [format_options({name: self.options[name] for name in self.changed_options})]
        if self.outdated:
            parts.append(f"older version {self.version}")
        return ", ".join(filter(None, parts))

    @cached_property
    def label(self) -> str:
        """The cell's row name in tables."""
        return f"{self.method} ({self.variant})" if self.variant else self.method

    @property
    def labels(self) -> tuple[object, ...]:
        """Within a context, a newer cell with the same labels supersedes this one."""
        return (self.label, self.seed, None if self.context.protocol_spec.has_nested_epochs else self.epochs)


@dataclass(frozen=True)
class CellRequest:
    """A manifest's entry for one cell: the fields of `CellSpec` that may differ between invocations."""

    key: str
    context_index: int  # in `Manifest.contexts`
    requested_epochs: tuple[int, ...]
    command: str = ""
    paper: PaperLink | None = None
    stale_results: tuple[str, ...] = ()  # ids of the family's results whose dependencies had changed
    replaced_results: tuple[str, ...] = ()  # ids of the family's results that `--force` replaces


@dataclass(frozen=True)
class Manifest:
    """The cells that one invocation requested, and the labels that it gave their inputs."""

    requested_at: float  # in seconds since 1970
    contexts: tuple[Context, ...]
    cells: tuple[CellRequest, ...]


@dataclass(frozen=True)
class ExampleImage:
    """One image kept for the report. Its PNG is a row of square tiles: the photograph, then masks."""

    role: str  # "helped", "harmed", "harmed-2", "harmed-3" or "typical"
    row: int  # in the records
    file: str  # tiles: photograph, ground truth, source prediction, then the prediction at each epoch of the records


@dataclass(frozen=True)
class Outcome:
    """How a cell's run ended, and the conditions under which it ran."""

    status: Status
    reason: str = ""
    notes: tuple[str, ...] = ()  # the method's remarks on this model, such as "reaches one BatchNorm layer"
    peak_memory_mb: float | None = None
    trained_fraction: float | None = None  # of the model's parameters, from 0 to 1
    hardware: str = ""  # timings compare only where this is equal
    versions: dict[str, str] = field(default_factory=dict)
    examples: tuple[ExampleImage, ...] = ()
    records_digest: str = ""
    engine: str = "eager"  # or "graph"; timings compare only where this and `concurrency` are equal too
    concurrency: int = 1  # episodes that ran at once
    arithmetic: str = ""  # what ran, such as "fp32 with TF32 convolutions"; empty where it was not recorded
    dependencies: tuple[Dependency, ...] = ()
    example_metric: str = "ber"  # the key of the metric that selected `examples`
    result_id: str = field(default="", compare=False)  # unique to each write of a result


@dataclass(frozen=True)
class Records:
    """One row per scored image, in the order in which the method received them.

    A binary task has `histograms`, and a multi-class task has `confusion`.
    Costs are what the method alone needs for that image to reach and predict that epoch.
    """

    epochs: NDArray[np.int64]  # (E,): 0 for `source`, 1..N if nested, else N alone
    names: NDArray[np.str_]  # (R,)
    groups: NDArray[np.str_]  # (R,): the scene
    stages: NDArray[np.int64]  # (R,): indices into `Context.stages`, interleaved if the protocol mixes stages
    histograms: NDArray[np.uint32] | None  # (E, R, 2, BINS)
    seconds: NDArray[np.float32]  # (E, R)
    forward: NDArray[np.float32]  # (E, R): passes of one image through the model
    backward: NDArray[np.float32]  # (E, R)
    confusion: NDArray[np.uint32] | None = None  # (E, R, C, C): true class by predicted class
    # (E, R, 15, 3): each bin's pixel count, correct count and summed top-class confidence. None in format 1.
    calibration: NDArray[np.floating] | None = None
    hd95: NDArray[np.floating] | None = None  # (E, R, C - 1), in pixels. None unless the run asked for it.

    def __post_init__(self) -> None:
        if (self.histograms is None) == (self.confusion is None):
            raise ValueError("Expected exactly one of `histograms` and `confusion`.")

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """The (E, R, C, C) pixel counts, true class by predicted class, for either kind of task."""
        counts = self.confusion if self.histograms is None else threshold_histograms(self.histograms)
        return np.asarray(counts, dtype=np.int64)

    def get_arrays(self) -> dict[str, Any]:
        """Return the arrays that are present, by name."""
        return {item.name: array for item in fields(self) if (array := getattr(self, item.name)) is not None}
