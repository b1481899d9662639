"""The example images that a run stored, in color. Stored bytes are always decoded and re-encoded."""

import base64
import io
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest

import numpy as np
from PIL import Image

from tta_bench.analysis.comparison import Comparison, Entry
from tta_bench.analysis.grouping import group_by
from tta_bench.analysis.scores import Scores
from tta_bench.analysis.study import Study
from tta_bench.core.palette import get_class_colours
from tta_bench.core.sizes import get_shape
from tta_bench.core.tasks import IGNORE_LABEL, TaskSpec
from tta_bench.core.text import make_printable
from tta_bench.metrics.definitions import Metric, get_metrics
from tta_bench.report.chart import subsample_epochs
from tta_bench.report.labels import format_context_title, format_stage
from tta_bench.report.method_styles import MethodStyles, Style
from tta_bench.report.text import format_count, format_number, join_nonempty

MAX_GALLERIES = 30  # bounds the page's size
_MAX_EPOCH_TILES, _MAX_TILE_SIZE = 7, 512
_BINARY_IGNORE_LEVEL = 128
_IGNORE_COLOR = "#999999"
_ROLE_HEADINGS = {
    "helped": "Most helped",
    "harmed": "Most harmed",
    "harmed-2": "Second most harmed",
    "harmed-3": "Third most harmed",
    "typical": "Typical",
}


@dataclass(frozen=True)
class Tile:
    """One image of a row, as a data URL."""

    caption: str
    url: str


@dataclass(frozen=True)
class TileRow:
    """The tiles of one test image."""

    heading: str
    image_name: str
    tiles: list[Tile]


@dataclass(frozen=True)
class Gallery:
    """The examples of one cell. With several epochs, the last row shows the first example's prediction by epoch."""

    label: str
    style: Style
    description: str
    rows: list[TileRow]


@dataclass(frozen=True, eq=False)
class GalleryBlock:
    """The galleries of one stream, from the best method to the worst. `aspect_ratio` is width over height."""

    title: str
    galleries: list[Gallery]
    legend: Sequence[tuple[str, str]]
    aspect_ratio: float
    notes: list[str]


@cache
def get_legend(task: TaskSpec) -> tuple[tuple[str, str], ...]:
    """Return the name and `#rrggbb` color of each value of a colored mask. The last is that of ignored pixels."""
    if task.is_binary:  # indexed by 2 * truth + prediction
        background, foreground = task.classes
        names = [background, f"false {foreground}", f"missed {foreground}", foreground]
        colors = ["#20242b", "#e69f00", "#3d9be0", "#ffffff"]
    else:
        names, colors = list(task.classes), [f"#{bytes(color).hex()}" for color in get_class_colours(task)]
    return (*zip(names, colors, strict=True), ("ignored", _IGNORE_COLOR))


def build_gallery_blocks(study: Study, styles: MethodStyles) -> dict[str, GalleryBlock]:
    """Build a block for each stream that stored examples, by stream key.

    At most `MAX_GALLERIES` galleries are built, selected round-robin. A block states how many of its own it omits.
    """
    streams = group_by(study.comparisons, lambda comparison: comparison.stream_key)
    candidates = [_select_entries_with_examples(stages[0]) for stages in streams.values()]
    interleaved_entries = [entry for entries in zip_longest(*candidates) for entry in entries if entry]
    selected_entries = set(interleaved_entries[:MAX_GALLERIES])
    blocks = {}
    for (key, stages), entries in zip(streams.items(), candidates, strict=True):
        galleries = [_build_gallery(stages, entry, styles) for entry in entries if entry in selected_entries]
        first_stage, omitted_count = stages[0], len(entries) - len(galleries)
        galleries = [gallery for gallery in galleries if gallery.rows]
        notes = (
            [f"Numbers are each image's own {first_stage.metric.title}. Select a row to enlarge it."]
            if galleries
            else []
        )
        if omitted_count:
            notes.append(f"The page's size limit leaves out the examples of {format_count(omitted_count, 'method')}.")
        if notes:
            height, width = get_shape(first_stage.context.size)
            legend = get_legend(first_stage.task)[: -1 if first_stage.task.ignore_index is None else None]
            blocks[key] = GalleryBlock(format_context_title(first_stage), galleries, legend, width / height, notes)
    return blocks


def _select_entries_with_examples(comparison: Comparison) -> list[Entry]:
    last_entries = {entry.label: entry for entry in comparison.entries if entry.scores and not entry.is_source}
    entries = [
        entry for entry in last_entries.values() if entry.cells[0].outcome.examples and not entry.spec.control_of
    ]
    return sorted(entries, key=lambda entry: comparison.metric.to_loss(entry.compute_mean(comparison.metric.key)))


def _build_gallery(stages: Sequence[Comparison], entry: Entry, styles: MethodStyles) -> Gallery:
    seeds, task, metric = min(entry.scores), stages[0].task, stages[0].metric
    cell = entry.scores[seeds].cell
    all_entries = (stage_entry for stage in stages for stage_entry in stage.entries)
    cell_scores = [scores for item in all_entries for scores in item.scores.values() if scores.cell is cell]
    epochs = sorted({scores.epoch for scores in cell_scores})
    rows: list[TileRow] = []
    epoch_rows: list[TileRow] = []
    for example in sorted(
        cell.outcome.examples[: len(_ROLE_HEADINGS)], key=lambda item: (item.role != "helped", item.role)
    ):
        scores_by_epoch = {scores.epoch: scores for scores in cell_scores if example.row in scores.rows}
        try:
            image, truth, source_mask, *masks = _decode_tiles(cell.read_example(example), 3 + len(epochs))
            if not scores_by_epoch:
                raise ValueError(f"row {example.row} is not in the records")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            warning = f"An example image in {cell.directory} is omitted: {error}"
            logging.getLogger("tta_bench").warning(make_printable(warning))
            continue
        final_scores = scores_by_epoch[epochs[-1]]
        stage, name = stages[final_scores.stage], str(final_scores.names[final_scores.rows == example.row][0])
        source_scores = stage.source.scores.get(seeds) if stage.source else None
        source_tile = Tile(
            _format_caption("source", source_scores, name, metric), encode_mask(source_mask, truth, task)
        )
        tiles = [
            Tile("image", _encode_image(image.convert("RGB"), "jpeg")),
            Tile("truth", encode_mask(truth, truth, task)),
            source_tile,
            Tile(_format_caption("adapted", final_scores, name, metric), encode_mask(masks[-1], truth, task)),
        ]
        heading = join_nonempty(", ", _ROLE_HEADINGS.get(example.role, example.role), format_stage(stage))
        rows.append(TileRow(heading, name, tiles))
        if not epoch_rows and len(epochs) > 1:
            epoch_tiles = _build_epoch_tiles(dict(zip(epochs, masks, strict=True)), truth, scores_by_epoch, name, stage)
            epoch_rows.append(TileRow("Epoch by epoch", name, [source_tile, *epoch_tiles]))

    description = f"epoch {entry.epoch}, seed {cell.spec.seed}"
    if len(stages[0].train_seeds) > 1:
        description += f", training seed {cell.spec.context.train_seed}"
    selection_key = cell.outcome.example_metric
    selection_title = get_metrics(task)[selection_key].title if selection_key in get_metrics(task) else selection_key
    description += f"; selected by the change from source in {selection_title}"
    return Gallery(entry.label, styles.get_style(entry), description, rows + epoch_rows)


def _build_epoch_tiles(
    masks: Mapping[int, Image.Image],
    truth: Image.Image,
    scores: Mapping[int, Scores],
    image_name: str,
    stage: Comparison,
) -> list[Tile]:
    return [
        Tile(
            _format_caption(f"epoch {epoch}", scores[epoch], image_name, stage.metric),
            encode_mask(masks[epoch], truth, stage.task),
        )
        for epoch in subsample_epochs(list(masks), _MAX_EPOCH_TILES)
    ]


def _format_caption(label: str, scores: Scores | None, image_name: str, metric: Metric) -> str:
    if scores is None or image_name not in scores.names or not metric.is_recorded(scores.statistics):
        return label
    return f"{label}: {format_number(metric.compute(scores.statistics[scores.names == image_name]))}"


def _decode_tiles(content: bytes | None, tile_count: int) -> list[Image.Image]:
    if content is None:
        raise ValueError("its file is missing")
    with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
        size = image.height
        if size > _MAX_TILE_SIZE or image.width != tile_count * size:
            raise ValueError(
                f"its size is {image.size}; expected a row of {tile_count} square tiles of at most {_MAX_TILE_SIZE} px"
            )
        return [image.crop((index * size, 0, (index + 1) * size, size)) for index in range(tile_count)]


def encode_mask(prediction: Image.Image, truth: Image.Image, task: TaskSpec) -> str:
    """Color a mask tile by `get_legend`, and return a PNG data URL. `truth` marks the ignored pixels."""
    levels, true_levels = (np.asarray(tile.convert("L")) for tile in (prediction, truth))
    colors = [color for _, color in get_legend(task)]
    if task.is_binary:
        indices = 2 * (true_levels > _BINARY_IGNORE_LEVEL) + (levels > _BINARY_IGNORE_LEVEL)
        is_ignored = true_levels == _BINARY_IGNORE_LEVEL
    else:
        indices, is_ignored = levels, true_levels == IGNORE_LABEL
    mask = Image.fromarray(np.where(is_ignored, len(colors) - 1, indices).astype(np.uint8))
    mask.putpalette(bytes.fromhex("".join(colors).replace("#", "")))
    return _encode_image(mask, "png")


def _encode_image(image: Image.Image, file_format: str) -> str:
    buffer = io.BytesIO()
    image.info.clear()
    image.save(buffer, file_format, quality=85)
    return f"data:image/{file_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
