"""Read groups.csv, which declares the scene of each image."""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tta_bench.core.errors import InputError
from tta_bench.data.dataset import SPLIT_NAMES, Sample, Splits
from tta_bench.data.error_lists import format_names
from tta_bench.data.formats import get_image_suffixes
from tta_bench.data.paths import normalize_unicode


class _Row(NamedTuple):
    line_number: int
    image: str
    group: str


def _read_rows(path: Path) -> Iterator[_Row]:
    """Yield the rows below the header, which also determines the delimiter."""
    text = path.read_text(encoding="utf-8-sig")
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = ([normalize_unicode(cell.strip()) for cell in row] for row in reader)
        for row in rows:
            header = [cell.lower() for cell in row]
            if "image" in header and "group" in header:
                for cells in filter(any, rows):
                    if any(cells[len(header) :]):
                        raise InputError(
                            f"Line {reader.line_num} of {path} has more cells than the header. "
                            f"Put a name that contains '{delimiter}' in double quotes."
                        )
                    record = dict(zip(header, cells, strict=False))
                    yield _Row(reader.line_num, record.get("image", ""), record.get("group", ""))
                return
    raise InputError(f"{path} has no header with the columns image and group. Start it with the line: image,group")


def assign_groups(splits: Mapping[str, tuple[Sample, ...]], path: Path) -> Splits:
    """Return `splits` with the groups that the CSV file `path` declares.

    Raises:
        InputError: If the file is malformed, lists no image, lists part of a split, or gives an image two groups.
    """
    try:
        rows = list(_read_rows(path))
    except (UnicodeError, csv.Error, OSError) as error:
        raise InputError(f"{path} cannot be read ({error}). Save it as 'CSV UTF-8'.") from error
    groups = {split: _match_rows(split, samples, rows, path) for split, samples in splits.items()}
    if not any(groups.values()):
        raise InputError(f"{path} names none of the dataset's images. Its image column takes their file names.")
    namespace = str(path.resolve())
    return {
        split: tuple(replace(sample, group=groups[split][sample.name], group_namespace=namespace) for sample in samples)
        if groups[split]
        else samples
        for split, samples in splits.items()
    }


def _get_file_name(sample: Sample) -> str:
    """Return the image's path relative to its split's image directory."""
    return normalize_unicode(str(PurePosixPath(sample.name).parent / sample.image.name))


def _index_by_spelling(samples: Sequence[Sample]) -> dict[str, str]:
    """Map each way to refer to a sample to its name. A subdirectory may be omitted where the rest is unique."""
    names = {sample.name.strip(): sample.name for sample in samples}
    names |= {_get_file_name(sample).strip(): sample.name for sample in samples}
    base_names = {spelling: spelling.rpartition("/")[2] for spelling in names}
    counts = Counter(base_names.values())
    return {base_name: names[spelling] for spelling, base_name in base_names.items() if counts[base_name] == 1} | names


def _find_sample_name(image: str, split: str, names: Mapping[str, str]) -> str | None:
    """Return the sample that the longest tail of the path `image` refers to, unless the path is in another split."""
    parts = image.replace("\\", "/").split("/")
    suffix = PurePosixPath(parts[-1]).suffix
    for start in range(len(parts)):
        tail = "/".join(parts[start:])
        stem = tail.removesuffix(suffix) if suffix.lower() in get_image_suffixes() else tail
        if name := names.get(tail) or names.get(stem):
            if "/" in name and start and "/" not in tail and parts[start - 1].lower() not in (split, "images"):
                return None  # a file of the same name in another subdirectory
            named_splits = [part.lower() for part in parts[:start][-3:] if part.lower() in SPLIT_NAMES]
            return None if named_splits and named_splits[-1] != split else name
    return None


def _match_rows(split: str, samples: Sequence[Sample], rows: Sequence[_Row], path: Path) -> dict[str, str]:
    """Return the group of each sample of one split, or nothing if the file does not list that split."""
    names = _index_by_spelling(samples)
    line_numbers: dict[str, dict[str, int]] = defaultdict(dict)  # by sample name and group
    for line_number, image, group in rows:
        if (name := _find_sample_name(image, split, names)) is None:
            continue
        if not group:
            raise InputError(f"Line {line_number} of {path} gives no group for {image}. Fill it in.")
        line_numbers[name].setdefault(group, line_number)
        if len(line_numbers[name]) > 1:
            raise InputError(
                f"Lines {min(line_numbers[name].values())} and {line_number} of {path} put {image} in different "
                f"groups. Keep one, or write {split}/{name} if two splits use that name."
            )
    missing = [_get_file_name(sample) for sample in samples if sample.name not in line_numbers]
    if line_numbers and missing:
        raise InputError(f"{path} gives no group for {format_names(missing)} of the {split} split. Add a row for each.")
    return {name: next(iter(groups)) for name, groups in line_numbers.items()}
