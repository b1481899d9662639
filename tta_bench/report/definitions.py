"""The page's heading, and one-line definitions of the terms, protocols, metrics and methods that it uses."""

from collections.abc import Iterable

from tta_bench.analysis.comparison import SOURCE
from tta_bench.analysis.study import Study
from tta_bench.core.tasks import TaskSpec
from tta_bench.metrics.definitions import Metric
from tta_bench.report.text import format_direction, format_list

SOURCE_DEFINITION = "The trained model, without adaptation."
# For cells of format 1, which store no `CellSpec.summary`.
_FORMAT_1_SUMMARIES = {
    "bn": "Blends each BatchNorm layer's source statistics with the batch's.",
    "cotta": "Learns from a moving average of itself, and restores random weights to their source values.",
    "eata": "ETA, with the weights that matter on source images held near their source values.",
    "eta": "TENT on the pixels of low entropy alone, with the most confident weighted most.",
    "grata": "Descends a consistency loss, at a rate set by its gradient's agreement with that of entropy.",
    "intent": "Averages predictions over blends of source and test statistics, weighted by entropy.",
    "memo": "Minimises the entropy of each pixel's mean probability over random views, with all weights.",
    "sar": "Sharpness-aware descent on the entropy of confident pixels, with a reset when the model collapses.",
    "selfcal": "Calibrates the prediction by the image's black level, statistics, colours and edges.",
    "tent": "Minimises entropy over the scale and shift of normalisation layers.",
    "tica": "Makes the predictions of two random views agree, in the foreground and in the background.",
    "tica-released": "TICA as in its authors' code: views compared without mapping back, after two sigmoids.",
    "views": "A control: the mean logit over flips and three scales, with nothing adapted.",
    "vptta": "Learns for each image a gain on its lowest frequencies that brings BatchNorm's inputs near the source's.",
}
_TERMS = {
    SOURCE: SOURCE_DEFINITION,
    "comparison": "The results that share test images, shift, source model, protocol and scoring. Compare within one.",
    "cell": "One stored run: a method with its options and seed, in one comparison or sequence.",
    "epoch": "One adaptation step on each image or batch.",
    "interval": "The 95% interval of a change, from resampling whole scenes. A verdict needs it to exclude zero.",
    "helped / harmed": "The numbers of images whose own score improved and worsened.",
}


def _format_task(task: TaskSpec) -> str:
    if task.is_shadow_detection:
        return "shadow detection"
    return f"{task.classes[1]} segmentation" if task.is_binary else f"{task.class_count}-class segmentation"


def format_heading(study: Study) -> str:
    """Format a heading that names the tasks of `study`."""
    tasks = dict.fromkeys(_format_task(comparison.task) for comparison in study.comparisons)
    return f"Test-time adaptation for {format_list(list(tasks))}"


def build_method_definitions(study: Study) -> dict[str, str]:
    """Build the definition of each method of `study`, by name: its newest stored summary, or else its citation."""
    specs = sorted((cell.spec for cell in study.cells), key=lambda spec: (bool(spec.summary), spec.requested_at))
    definitions = {
        spec.method_name: spec.summary
        or _FORMAT_1_SUMMARIES.get(spec.method_name)
        or spec.citation
        or "The method's class has no docstring."
        for spec in specs
    }
    return dict(sorted((definitions | {SOURCE: SOURCE_DEFINITION}).items()))


def build_definitions(study: Study, metrics: Iterable[Metric]) -> dict[str, dict[str, str]]:
    """Build the definitions of `study` and of `metrics`, by heading and term. No group is empty."""
    protocols = (comparison.context.protocol_spec for comparison in study.comparisons)
    methods = {name: text for name, text in build_method_definitions(study).items() if name != SOURCE}
    if any(cell.spec.control_of for cell in study.cells):
        methods["METHOD-lr0"] = "A control: the method at learning rate 0, which keeps all but its gradient steps."
    groups = {
        "Terms and protocols": _TERMS | {protocol.name: protocol.summary for protocol in protocols},
        "Methods": methods,
        "Metrics": {item.title: f"{item.definition} In {item.unit}; {format_direction(item)}." for item in metrics},
    }
    return {heading: definitions for heading, definitions in groups.items() if definitions}
