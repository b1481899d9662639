"""`predict`: masks for images that have no labels, at each image's own size."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from tta_bench.config.assignments import Assignments, parse_owner_assignments
from tta_bench.config.declarations import check_range
from tta_bench.config.settings import Settings, check_device
from tta_bench.core.limits import MAX_EPOCHS
from tta_bench.core.plugins import PluginFiles, load_plugins
from tta_bench.core.registry import METHODS
from tta_bench.data.lookup import open_dataset
from tta_bench.data.paths import normalize_unicode
from tta_bench.sweep.precheck import require_extra
from tta_bench.sweep.prediction_files import (
    assign_output_paths,
    find_input_images,
    list_probability_kinds,
    prepare_png_outputs,
)
lazy from tta_bench.adaptation.method_options import build_method_options
lazy from tta_bench.backends.devices import resolve_device
lazy from tta_bench.core.progress import ProgressDisplay
lazy from tta_bench.data.validation import validate_images
lazy from tta_bench.execution.executor import WorkerSlot
lazy from tta_bench.execution.worker import Worker
lazy from tta_bench.models.checkpoint import read_checkpoint_info
lazy from tta_bench.sweep.method_calls import call_method_function
lazy from tta_bench.sweep.prediction import PredictionJob, PredictionTarget, write_predictions


def predict(
    images: Sequence[str | Path] | str | Path,
    *,
    checkpoint: str | Path,
    out: str | Path,
    method: str = "source",
    epochs: int = 5,
    seed: int = 0,
    crf: bool = False,
    probabilities: bool = False,
    overlays: bool = False,
    set: Assignments | Sequence[str] = (),
    plugin: PluginFiles = (),
    train_on: str | Path | None = None,
    device: str = "auto",
    engine: Literal["auto", "graph", "eager"] = "auto",
    force: bool = False,
) -> dict[Path, Path]:
    """Adapt to each image alone, as `episodic` does, write its mask at its own size, and map images to masks.

    A mask holds 0 and 255 if the checkpoint's task is binary, and otherwise class indices.

    Args:
        images: Image files, and directories, which are read with their subdirectories.
        checkpoint: The source model.
        out: The output directory. It mirrors the subdirectories of `images`.
        method: A registered method.
        epochs: Adaptation steps per image.
        seed: The seed of adaptation.
        crf: Refine each prediction with a dense CRF.
        probabilities: Also write 8-bit maps to `out/probabilities`, with a subdirectory `class-INDEX` per class if
            there are more than two.
        overlays: Also write the images, blended with the classes' colours, to `out/overlays`.
        set: Options of the method, as in `--set`.
        plugin: Python files to load first.
        train_on: The dataset whose training images a method's `prepare` receives.
        device: auto, cpu, cuda or cuda:N.
        engine: auto, graph or eager: when CUDA graphs are replayed.
        force: Replace files that are not unedited outputs of `predict`. An input is never replaced.

    Raises:
        InputError: An input is invalid, the method is not applicable, or an output cannot be written.
        WorkerError: The method failed or diverged.
    """
    check_range("epochs", epochs, 1, MAX_EPOCHS)
    check_device(device)
    engine = Settings(engine=engine).engine
    load_plugins(plugin)
    METHODS.check_name(method)
    assignments = parse_owner_assignments([method], set)
    checkpoint, out = Path(checkpoint).expanduser(), Path(out).expanduser().absolute()
    input_images = find_input_images([images] if isinstance(images, str | Path) else images, out)
    if crf:
        require_extra("pydensecrf", "crf", "--crf")
    options = build_method_options(method, assignments.get(method, {}))
    source_images = [sample.image for sample in open_dataset(str(train_on)).splits.get("train", ())] if train_on else []
    info, device = read_checkpoint_info(checkpoint), resolve_device(device)
    validate_images([*input_images, *source_images])

    optional_kinds = {**dict.fromkeys(list_probability_kinds(info.task), probabilities), "overlays": overlays}
    directories = {"mask": out} | {kind: out / kind for kind, enabled in optional_kinds.items() if enabled}
    outputs = assign_output_paths(input_images, directories)
    output_paths = [path for paths in outputs.values() for path in paths.values()]
    prepare_png_outputs(output_paths, [*input_images, *source_images], "predict", force=force)
    targets = [
        PredictionTarget(image, normalize_unicode(path.with_suffix("").as_posix()), outputs[image])
        for image, path in input_images.items()  # named as the samples of `run`, since a name seeds its episode
    ]
    job = PredictionJob(targets, checkpoint, info.size, method, options, epochs, seed, crf, source_images, engine)
    with ProgressDisplay() as display, Worker() as worker, display.track_task("Predicting") as notify:
        call_method_function(WorkerSlot(worker, device), write_predictions, notify, job, method)
    return {image: paths["mask"] for image, paths in outputs.items()}
