"""`train`: one source model, written to a file of the user's choice."""

import filecmp
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from tta_bench.config.assignments import Assignments, parse_owner_assignments
from tta_bench.config.declarations import check_range
from tta_bench.config.settings import DEFAULT_BACKBONE, check_device
from tta_bench.core.errors import InputError
from tta_bench.core.files import write_atomically
from tta_bench.core.outputs import check_replaceable, create_output_directory
from tta_bench.core.plugins import PluginFiles, load_plugins
from tta_bench.core.sizes import ImageSize, parse_size
from tta_bench.data.lookup import open_dataset
lazy from tta_bench.backends.devices import resolve_device
lazy from tta_bench.core.progress import ProgressDisplay
lazy from tta_bench.data.leaks import check_split_leaks
lazy from tta_bench.data.validation import compute_data_digest, validate_samples
lazy from tta_bench.execution.local import LocalExecutor
lazy from tta_bench.models.checkpoint import read_checkpoint_info
lazy from tta_bench.sweep.training_stage import TrainingStage
lazy from tta_bench.training.job import TrainingJob, create_training_job


def train(
    out: str | Path,
    *,
    backbone: str = DEFAULT_BACKBONE,
    dataset: str | Path = "demo",
    epochs: int | None = None,
    size: ImageSize | str | None = None,
    limit: int | None = None,
    set: Assignments | Sequence[str] = (),
    plugin: PluginFiles = (),
    data_root: Path | None = None,
    device: str = "auto",
    force: bool = False,
) -> Path:
    """Train a source model, or copy it from the cache that `run` shares, and return `out`. Training resumes.

    Args:
        out: The safetensors file to write.
        backbone: A registered or timm name.
        dataset: A registered name or a directory.
        epochs: Overrides the recipe's epoch count.
        size: The input's side in pixels, or its height and width as (360, 480) or "360x480". None is the dataset's.
        limit: Train on only the first `limit` images by name.
        set: Options of `train` and of the backbone, as in `--set`.
        plugin: Python files to load first.
        data_root: Where named datasets are.
        device: auto, cpu, cuda or cuda:N.
        force: Replace `out` even if it is not this checkpoint.

    Raises:
        InputError: An input is invalid, the splits overlap, or `out` cannot be written.
        WorkerError: Training failed.
    """
    out, assignments = Path(out).expanduser(), parse_owner_assignments(["train", backbone], set)
    size = None if size is None else parse_size(size)
    check_range("limit", limit, 1, 10**9)
    check_device(device)
    if epochs is not None:
        assignments.setdefault("train", {})["epochs"] = epochs
    load_plugins(plugin)
    source_dataset, device = open_dataset(str(dataset), data_root), resolve_device(device)
    splits = {
        split: validate_samples(source_dataset.splits.get(split, ())[: limit if split == "train" else None])
        for split in ("train", "val", "test")
    }
    check_split_leaks(splits, official=bool(source_dataset.official_counts))
    job = create_training_job(backbone, source_dataset, splits["train"], splits["val"], size, assignments)
    check_replaceable(out, partial(_is_output_of_job, job), force=force)
    create_output_directory(out.parent)
    with ProgressDisplay() as display:
        if job.is_done:
            display.print_message("This model is already trained, and is taken from the cache.")
        else:
            LocalExecutor([device]).run_stages([TrainingStage([job])], display)
    # Again, now by content: equal settings give other weights on other hardware.
    check_replaceable(out, partial(_is_output_of_job, job), force=force)
    write_atomically(out, job.path.read_bytes())
    return out


def _is_output_of_job(job: TrainingJob, path: Path) -> bool:
    """Compare `path` with the job's checkpoint, or only with its settings and data while it is untrained."""
    if job.is_done:
        return filecmp.cmp(path, job.path, shallow=False)
    try:
        info = read_checkpoint_info(path)
    except InputError:
        return False
    data_digest = compute_data_digest(job.train) if job.train else None
    expected = (job.backbone, job.size, job.options, asdict(job.recipe), job.task, data_digest)
    return (info.backbone, info.size, info.options, info.recipe, info.task, info.data.get("digest")) == expected
