"""The settings of a sweep. Each is declared once, here, and checked without importing torch."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from tta_bench.config.assignments import Assignments, normalize_assignments
from tta_bench.config.declarations import Role, declare_setting, read_setting_specs
from tta_bench.core import limits
from tta_bench.core.errors import InputError
from tta_bench.core.protocols import PROTOCOLS, ProtocolSpec
from tta_bench.core.sizes import ImageSize
from tta_bench.data.shifts import parse_shift
from tta_bench.metrics.definitions import METRIC_KEYS_HELP

DEFAULT_BACKBONE = "resnet18"
DEFAULT_DATASET = "demo"
STREAM_BATCH_SIZE = 4


def _list_protocols(condition: Callable[[ProtocolSpec], bool]) -> str:
    return ", ".join(name for name, spec in PROTOCOLS.items() if condition(spec))


def check_device(name: str) -> str:
    """Return `name` if it is a valid value of `--device`, and raise `InputError` otherwise."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not '{name}'.")
    return name


@dataclass(frozen=True)
class Settings:
    """The options of `tta-bench run`, under the same names. Lists may be given as comma-separated text.

    Raises:
        InputError: A value, or a combination of values, is invalid.
    """

    methods: Sequence[str] = declare_setting(
        ("tent", "eta", "bn", "tica"), Role.PLANNED, "`source` always runs.", keeps_preset_comparable=True
    )
    backbones: Sequence[str] = declare_setting(
        (), Role.PLANNED, "Registered or timm names.", default_help=DEFAULT_BACKBONE, keeps_preset_comparable=True
    )
    datasets: Sequence[str | Path] | None = declare_setting(
        None,
        Role.PLANNED,
        "Registered names or directories.",
        default_help=DEFAULT_DATASET,
        keeps_preset_comparable=True,
    )
    epochs: Sequence[int] = declare_setting(
        (5,), Role.PLANNED, "The epoch counts that tables show.", bounds=(1, limits.MAX_EPOCHS)
    )
    protocols: Sequence[str] = declare_setting(
        ("episodic",), Role.PLANNED, f"Any of {', '.join(PROTOCOLS)}.", choices=PROTOCOLS
    )
    # A continual stream may return to a shift.
    shifts: Sequence[str] = declare_setting(
        ("none",), Role.PLANNED, "Such as none,brightness:0.25.", parse=parse_shift, keeps_duplicates=True
    )
    seeds: Sequence[int] = declare_setting(
        (0,), Role.PLANNED, "Seeds of adaptation and stream order.", bounds=(0, 2**32), keeps_preset_comparable=True
    )
    size: ImageSize | None = declare_setting(
        None,
        Role.PLANNED,
        "Input size in pixels: a side, or height by width.",
        metavar="N|HxW",
        default_help="the checkpoint's or the dataset's",
        bounds=(limits.MIN_SIZE, limits.MAX_SIZE),
    )
    batch_size: Sequence[int] | None = declare_setting(
        None,
        Role.PLANNED,
        "Images per batch, under all protocols but episodic.",
        default_help=str(STREAM_BATCH_SIZE),
        bounds=(1, limits.MAX_BATCH_SIZE),
    )
    limit: int | None = declare_setting(
        None, Role.PLANNED, "Score only the first N images by name.", metavar="N", bounds=(1, 10**9)
    )
    split: Literal["test", "val"] = declare_setting("test", Role.IDENTITY, "The split to score.", context_field="split")
    train_on: str | Path | None = declare_setting(
        None, Role.PLANNED, "The dataset that gives the source model or the source images.", metavar="DATASET"
    )
    checkpoint: Sequence[Path] = declare_setting(
        (), Role.PLANNED, "A source model, instead of training one.", is_repeatable=True
    )
    set: Assignments = declare_setting(
        {},
        Role.PLANNED,
        "An option of a method, a backbone or `train`.",
        metavar="OWNER.OPTION=VALUE",
        parse=normalize_assignments,
        is_repeatable=True,
    )
    plugin: Sequence[Path] = declare_setting(
        (),
        Role.PLANNED,
        "A Python file that registers methods, backbones or datasets.",
        is_repeatable=True,
        keeps_preset_comparable=True,
    )
    controls: bool = declare_setting(
        False, Role.PLANNED, "Add zero-learning-rate controls, and `views`.", keeps_preset_comparable=True
    )
    crf: bool = declare_setting(False, Role.IDENTITY, "Refine each prediction by a dense CRF.", context_field="crf")
    precision: Literal["fp32", "bf16"] = declare_setting(
        "fp32", Role.IDENTITY, "bf16 keeps float32 weights.", context_field="precision"
    )
    cut: float = declare_setting(
        0.5,
        Role.IDENTITY,
        "With two classes, the probability above which a pixel is foreground.",
        bounds=(0.001, 0.999),
        context_field="threshold",
    )
    score_size: ImageSize | None = declare_setting(
        None,
        Role.IDENTITY,
        "Score at this size in pixels.",
        metavar="N|HxW",
        default_help="each mask's own size",
        bounds=(1, limits.MAX_SIZE),
        context_field="score_size",
    )
    data_root: Path | None = declare_setting(
        None,
        Role.PLANNED,
        "The directory that holds named datasets.",
        default_help="$TTA_BENCH_DATA",
        keeps_preset_comparable=True,
    )
    train_seeds: Sequence[int] = declare_setting(
        (),
        Role.PLANNED,
        "Train one source model per seed, all in one comparison.",
        default_help="the recipe's, 0",
        bounds=(0, 2**32),
        keeps_preset_comparable=True,
    )
    domains: Sequence[str | Path] = declare_setting(
        (), Role.PLANNED, "Datasets that form the stages of one continual or mixed cell.", keeps_duplicates=True
    )
    rounds: int = declare_setting(
        1, Role.PLANNED, "Passes of a continual cell over its domains and shifts.", bounds=(1, limits.MAX_ROUNDS)
    )
    predict: Literal["after", "before"] = declare_setting(
        "after", Role.IDENTITY, "In a stream, score a batch after or before its last step.", context_field="predict"
    )
    metric: str | None = declare_setting(
        None,
        Role.EXECUTION,
        f"The metric of the table, the example images and tuning: {METRIC_KEYS_HELP}",
        metavar="NAME",
        default_help="the dataset's",
    )
    out: Path = declare_setting(Path("results"), Role.EXECUTION, "The results directory.")
    save_masks: bool = declare_setting(False, Role.EXECUTION, "Keep the predicted masks in each cell's directory.")
    images: bool = declare_setting(True, Role.EXECUTION, "Keep a few thumbnails for the report.")
    device: Sequence[str] = declare_setting(
        ("auto",), Role.EXECUTION, "auto, cpu, cuda, or several as in cuda:0,cuda:1.", parse=check_device
    )
    workers: int | None = declare_setting(
        None,
        Role.EXECUTION,
        "Cells at once; 0 runs in this process.",
        default_help="one per device",
        bounds=(0, limits.MAX_WORKERS),
    )
    shard: str | None = declare_setting(None, Role.EXECUTION, "Run only the I-th of N shards.", metavar="I/N")
    executor: Literal["local", "slurm"] = declare_setting("local", Role.EXECUTION, "Where the cells run.")
    slurm: Sequence[str] = declare_setting(
        (), Role.EXECUTION, "A job parameter, such as partition=gpu.", metavar="NAME=VALUE", is_repeatable=True
    )
    force: bool = declare_setting(False, Role.EXECUTION, "Run every requested cell again, even if it is finished.")
    engine: Literal["auto", "graph", "eager"] = declare_setting(
        "auto",
        Role.EXECUTION,
        "Replay CUDA graphs where that repays their start-up (auto), whenever possible (graph) or never (eager).",
    )

    def __post_init__(self) -> None:
        for name, spec in SETTING_SPECS.items():
            object.__setattr__(self, name, spec.convert_value(getattr(self, name)))
        self._check_protocols()
        self._check_combinations()

    def _check_protocols(self) -> None:
        if max(self.batch_size or [1]) > 1:
            self._require_protocol("An episode is one image, so --batch-size", lambda spec: not spec.is_episodic)
        if self.domains:
            self._require_protocol("--domains makes the stages of one cell, so it", lambda spec: spec.has_stages)
        if self.rounds > 1:
            self._require_protocol("--rounds repeats a sequence of stages, so it", lambda spec: spec.chains_shifts)
        if self.predict == "before" and (others := [spec for spec in self.protocol_specs if not spec.is_streaming]):
            raise InputError(
                f"--predict before is not defined under {others[0].name}, where epoch 0 is already the prediction "
                f"before any update. Use only --protocols {_list_protocols(lambda spec: spec.is_streaming)}."
            )

    def _require_protocol(self, subject: str, condition: Callable[[ProtocolSpec], bool]) -> None:
        if not any(map(condition, self.protocol_specs)):
            raise InputError(f"{subject} needs one of --protocols {_list_protocols(condition)}.")

    def _check_combinations(self) -> None:
        if self.train_seeds and self.checkpoint:
            raise InputError(
                "--train-seeds trains source models, and --checkpoint gives one. Leave out one of the two."
            )
        if self.train_seeds and "seed" in self.set.get("train", {}):
            raise InputError(
                "--train-seeds and --set train.seed both give the training seed. Leave out one of the two."
            )
        if len(self.device) > 1 and self.workers is not None and self.workers < len(self.device):
            raise InputError(f"{len(self.device)} devices need at least as many --workers.")
        if self.executor == "slurm" and self.shard:
            raise InputError("--executor slurm splits the cells itself. Leave out --shard.")
        if self.slurm and (self.executor != "slurm" or not all("=" in parameter for parameter in self.slurm)):
            raise InputError("--slurm takes NAME=VALUE, as in partition=gpu, and needs --executor slurm.")
        index, count = self.shard_position
        if not 1 <= index <= count:
            raise InputError(f"--shard takes I/N with I from 1 to N, as in 1/3, not '{self.shard}'.")

    @property
    def shard_position(self) -> tuple[int, int]:
        """The shard's index, counted from 1, and the shard count."""
        match = re.fullmatch(r"(\d+)/(\d+)", self.shard or "1/1")
        return (int(match[1]), int(match[2])) if match else (0, 0)

    @property
    def effective_backbones(self) -> Sequence[str]:
        """The backbones that are trained when there is no checkpoint."""
        return self.backbones or (DEFAULT_BACKBONE,)

    @property
    def effective_datasets(self) -> Sequence[str | Path]:
        """The datasets, with the default. It is empty if `domains` or `train_on` decides the source dataset."""
        return self.datasets or (() if self.domains else (DEFAULT_DATASET,))

    @property
    def protocol_specs(self) -> list[ProtocolSpec]:
        """The properties of each of `protocols`."""
        return [PROTOCOLS[name] for name in self.protocols]

    def get_batch_sizes(self, protocol: ProtocolSpec) -> Sequence[int]:
        """Return the batch sizes that are swept under `protocol`."""
        return (1,) if protocol.is_episodic else self.batch_size or (STREAM_BATCH_SIZE,)

    def select_protocols(self, protocols: Sequence[str], **changes: Any) -> Self:
        """Return a copy with only `protocols` and with `changes`, in which the settings that they ignore are reset."""
        specs = [PROTOCOLS[name] for name in protocols]
        if all(spec.is_episodic for spec in specs):
            changes["batch_size"] = None
        if not any(spec.has_stages for spec in specs):
            changes["domains"] = ()
        if not any(spec.chains_shifts for spec in specs):
            changes["rounds"] = 1
        return replace(self, protocols=protocols, **changes)

    def get_changed_values(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults, by name."""
        return {
            name: getattr(self, name) for name, spec in SETTING_SPECS.items() if getattr(self, name) != spec.default
        }

    def get_context_values(self) -> dict[str, Any]:
        """Return the identity settings as keyword arguments of `Context`."""
        extra_names = get_extra_setting_defaults()
        # Omitting defaults keeps the keys of existing cells when a setting is added.
        extra = {name: _encode_value(value) for name, value in self.get_changed_values().items() if name in extra_names}
        fields = {spec.context_field: getattr(self, name) for name, spec in SETTING_SPECS.items() if spec.context_field}
        return fields | {"extra_settings": extra}


SETTING_SPECS = read_setting_specs(Settings)


def _encode_value(value: object) -> object:
    """Return a scalar that is equal before and after storage, and fits one CSV field."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, Path) else value


def get_extra_setting_defaults() -> dict[str, Any]:
    """Return the default of each identity setting that `Context.extra_settings` holds, by name."""
    return {
        name: _encode_value(spec.default)
        for name, spec in SETTING_SPECS.items()
        if spec.role is Role.IDENTITY and not spec.context_field
    }
