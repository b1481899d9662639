"""Titles and descriptions of comparisons, entries and timing environments."""

from collections.abc import Sequence

from tta_bench.analysis.comparison import NO_SHIFT, Comparison, Entry
from tta_bench.analysis.cost import TimingEnvironment
from tta_bench.core.sizes import format_size
from tta_bench.report.text import format_count, join_nonempty
from tta_bench.store.context import Context

# Written here because the report does not import the methods. A plugin keeps its registered name.
_DISPLAY_NAMES = {
    **{method: method.upper() for method in ("bn", "eata", "eta", "memo", "sar", "tent", "tica", "vptta")},
    "cotta": "CoTTA",
    "grata": "GraTa",
    "intent": "InTEnt",
    "selfcal": "SelfCal",
    "source": "Source",
    "tica-released": "TICA-released",
    "views": "View averaging",
}


def get_display_name(method: str) -> str:
    """Return the name of `method` as papers write it."""
    return _DISPLAY_NAMES.get(method, method)


def format_display_label(entry: Entry) -> str:
    """Format the label of `entry` with its method's display name."""
    return get_display_name(entry.spec.method_name) + entry.label.removeprefix(entry.spec.method_name)


def format_image_count(comparison: Comparison) -> str:
    """Format the number of scored images, as `3 of 120 images` for a subset of the split."""
    image_count, total_count = comparison.image_count, comparison.stage_spec.total_images
    if comparison.context.limit is None or image_count == total_count:
        return format_count(image_count, "image")
    if total_count is None:
        return f"{format_count(image_count, 'image')} selected by --limit"
    return f"{image_count} of {total_count} images"


def _format_settings(comparison: Comparison) -> dict[str, str]:
    """Format each setting of `get_setting_values`, by name."""
    context = comparison.context
    return {
        "model": context.model,
        "split": f"{context.split} split",
        "images": format_image_count(comparison),
        "size": f"{format_size(context.size)} px",
        "batch_size": f"batch {context.batch_size}",
        "precision": " or ".join(comparison.arithmetics),
        "threshold": f"threshold {context.threshold:.4g}",
        "score_size": f"scored at {format_size(context.score_size)} px"
        if context.score_size
        else "scored at mask size",
        "crf": "with CRF" if context.crf else "no CRF",
        **{name: f"{name}={value}" for name, value in context.extra_settings.items()},
    }


def format_shared_settings(comparison: Comparison) -> list[str]:
    """Format the input size, and each setting but the model and the images that differs from its default."""
    context = comparison.context
    is_omitted = {
        **dict.fromkeys(("model", "images"), True),
        "split": context.split == "test",
        "batch_size": context.batch_size == 1,
        "precision": comparison.arithmetics == [Context.precision],
        "threshold": context.threshold == Context.threshold,
        "score_size": context.score_size == Context.score_size,
        "crf": context.crf == Context.crf,
    }
    return [text for name, text in _format_settings(comparison).items() if not is_omitted.get(name)]


def format_description(comparison: Comparison) -> str:
    """Describe the images, the source model, and the settings that differ from their defaults."""
    context = comparison.context
    split = f"{context.split} split"
    images = f"{format_image_count(comparison)} of the {split}"
    if comparison.scene_count and comparison.scene_count != comparison.image_count:
        images += f", in {format_count(comparison.scene_count, 'scene')}"
    if context.official is False:
        images += ", not the official split"
    settings = [text for text in format_shared_settings(comparison) if text != split]
    return "; ".join([images, f"model: {context.model}", *settings])


def format_model(comparison: Comparison) -> str:
    """Format the backbone with the settings that distinguish `comparison` from the others."""
    backbone = comparison.context.backbone
    if not comparison.distinguishing_settings:
        return backbone
    settings = _format_settings(comparison)
    return f"{backbone} ({', '.join(settings[name] for name in comparison.distinguishing_settings)})"


def format_protocol(context: Context) -> str:
    """Format the protocol, and `--predict before`."""
    return context.protocol + " (predicted before the update)" * (context.predict == "before")


def format_conditions(context: Context) -> str:
    """Format the protocol, the domains, the shifts and the rounds."""
    separator = " and " if context.protocol_spec.mixes_stages else " then "
    shifts = "" if context.shifts == (NO_SHIFT,) else separator.join(context.shifts)
    rounds = format_count(context.rounds, "round") if context.rounds > 1 else ""
    return join_nonempty(", ", format_protocol(context), separator.join(context.domains), shifts, rounds)


def format_stage_images(comparison: Comparison) -> str:
    """Name the images of one stage: by their domain if there are domains, and by their shift."""
    if not comparison.context.domains:
        return "clean afterwards" if comparison.measures_forgetting else comparison.shift
    if comparison.measures_forgetting:
        return f"{comparison.dataset} afterwards"
    return comparison.dataset if comparison.shift == NO_SHIFT else f"{comparison.dataset}, {comparison.shift}"


def format_stage(comparison: Comparison) -> str:
    """Name the stage, or return an empty string if the protocol has only one."""
    context = comparison.context
    if not context.protocol_spec.has_stages:
        return ""
    if comparison.measures_forgetting or context.protocol_spec.mixes_stages:
        return format_stage_images(comparison)
    round_text = f", round {comparison.stage_spec.round}" if context.rounds > 1 else ""
    return f"stage {comparison.stage}: {format_stage_images(comparison)}{round_text}"


def format_context_title(comparison: Comparison) -> str:
    """Format a title for all stages of the context of `comparison`."""
    context = comparison.context
    dataset = f"from {context.dataset}" if context.domains else context.dataset
    return f"{dataset}, {format_model(comparison)}, {format_conditions(context)}"


def format_title(comparison: Comparison) -> str:
    """Format a title that identifies `comparison` within its study."""
    return join_nonempty("; ", format_context_title(comparison), format_stage(comparison))


def format_column_heading(comparison: Comparison) -> list[str]:
    """Format the lines that identify `comparison` within its panel."""
    dataset = "" if comparison.context.domains else comparison.dataset  # the stage names a domain
    return [line for line in (dataset, format_model(comparison), format_stage(comparison)) if line]


def get_epoch_counts(entries: Sequence[Entry]) -> list[int]:
    """Return the sorted distinct epoch counts of the `entries` that adapt."""
    return sorted({entry.epoch for entry in entries if not entry.is_source})


def format_entry_label(entry: Entry, entries: Sequence[Entry]) -> str:
    """Format the label of `entry`, with its epoch count unless all `entries` have the same."""
    if entry.is_source or len(get_epoch_counts(entries)) <= 1:
        return entry.label
    return f"{entry.label}, {entry.epoch} ep."


def format_caption(entries: Sequence[Entry], *sentences: str) -> str:
    """Join `sentences`, and state the epoch count of `entries` where `format_entry_label` omits it."""
    epoch_counts = get_epoch_counts(entries)
    return join_nonempty(" ", *sentences, f"Methods are at epoch {epoch_counts[0]}." if len(epoch_counts) == 1 else "")


def format_timing_environment(environment: TimingEnvironment) -> str:
    """Format the hardware, the engine and the concurrency."""
    hardware = environment.hardware or "unknown hardware"
    return f"{hardware} ({environment.engine} engine, concurrency {environment.concurrency})"
