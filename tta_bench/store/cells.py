"""Cells on disk: one directory of plain files each, written atomically and validated on reading."""

import hashlib
import io
import shutil
import uuid
import zipfile
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from tta_bench.core.errors import InputError
from tta_bench.core.files import convert_write_errors, slugify, write_atomically, write_files_atomically
from tta_bench.core.hashing import compute_file_digest
from tta_bench.store.codec import encode_document, read_document
from tta_bench.store.manifests import Request, apply_requests, read_requests
from tta_bench.store.npz import NpzReader
from tta_bench.store.schema import CellSpec, ExampleImage, Outcome, Records

SPEC_FILE, RESULT_FILE, FAILURE_FILE, RECORDS_FILE = "cell.json", "result.json", "failure.json", "records.npz"
PROGRESS_DIRECTORY = ".unfinished"


@dataclass(frozen=True)
class StoredCell:
    """A cell's directory, with its specification and its outcome."""

    directory: Path
    spec: CellSpec
    outcome: Outcome

    def load_records(self, *, counts_only: bool = False) -> Records:
        """Read the records, at every call, so that many cells need not be in memory at once.

        Args:
            counts_only: Where a binary cell stores its counts, return them as `confusion` and skip `histograms`.

        Raises:
            InputError: The records file is missing or malformed.
        """
        return _read_records(self.directory / RECORDS_FILE, counts_only)

    def has_distances(self) -> bool:
        """Return whether the records of a finished cell hold `hd95`, without reading an array."""
        with np.load(self.directory / RECORDS_FILE, allow_pickle=False) as arrays:
            return "hd95" in arrays

    def read_example(self, example: ExampleImage) -> bytes | None:
        """Read an example's PNG. Return None if it was removed, or is a link that could lead out of the cell."""
        path = self.directory / Path(example.file).name
        return path.read_bytes() if path.is_file() and not path.is_symlink() else None


def _read_records(path: Path, counts_only: bool = False) -> Records:
    try:
        reader = NpzReader(path)
        stored_names = {field.name: field.name for field in fields(Records) if field.name in reader.names}
        if counts_only and "counts" in reader.names:
            stored_names["confusion"] = "counts"
            del stored_names["histograms"]
        present: dict[str, Any] = {name: reader.read_array(key) for name, key in stored_names.items()}
        return Records(histograms=present.pop("histograms", None), **present)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a records file: {error}") from error


def build_directory_name(spec: CellSpec) -> str:
    """Build a cell's directory name from its labels and its key."""
    context = spec.context
    labels = (context.dataset, "+".join(context.shifts), context.backbone, spec.method, context.protocol)
    return "_".join([*map(slugify, labels), f"s{spec.seed}", f"e{spec.epochs}", spec.key[:16]])


def get_masks_directory(cell_directory: Path, epoch: int) -> Path:
    """Return the directory of a cell's predicted masks at `epoch`."""
    return cell_directory / "masks" / f"epoch-{epoch}"


def write_spec(directory: Path, spec: CellSpec) -> None:
    """Write `cell.json` into `directory`. Raises `WriteError` on failure."""
    write_atomically(directory / SPEC_FILE, encode_document(spec))


def _find_equal_records(directory: Path, records: Records | None) -> Records | None:
    """Return the stored records, if they come from the same predictions as `records`."""
    if records is None or read_outcome(directory).status != "done":
        return None
    stored = _read_records(directory / RECORDS_FILE)
    name = "confusion" if records.histograms is None else "histograms"
    return stored if np.array_equal(getattr(stored, name), getattr(records, name)) else None


def _remove_other_masks(directory: Path, mask_epochs: Collection[int]) -> None:
    outdated = set(directory.glob("masks/*/")) - {get_masks_directory(directory, epoch) for epoch in mask_epochs}
    for masks_directory in outdated:
        with convert_write_errors(masks_directory):
            shutil.rmtree(masks_directory)


def write_outcome(
    directory: Path,
    outcome: Outcome,
    records: Records | None = None,
    example_files: Mapping[str, bytes] | None = None,
    *,
    mask_epochs: Collection[int] | None = None,
) -> None:
    """Store how a cell's run ended. A failure, of the run or of this write, leaves an earlier result intact.

    Args:
        directory: The cell's directory.
        outcome: The outcome. Its `records_digest` and `result_id` are filled in.
        records: The records of a finished run.
        example_files: The PNG of each example image, by file name.
        mask_epochs: The epochs whose masks this run saved. Masks of a different, earlier result are removed.
            None keeps all masks.

    Raises:
        WriteError: A file could not be written.
    """
    if outcome.status == "failed":
        # A file of its own, so that copying a failure over a finished cell loses nothing.
        write_atomically(directory / FAILURE_FILE, encode_document(outcome))
        return
    contents: dict[Path, bytes | str] = {directory / name: content for name, content in (example_files or {}).items()}
    equal_records = _find_equal_records(directory, records)
    if records is not None:
        if equal_records and records.hd95 is None:  # a run that only adds masks keeps the distances
            records = replace(records, hd95=equal_records.hd95)
        buffer = io.BytesIO()
        arrays = records.get_arrays()
        if records.histograms is not None:
            arrays["counts"] = records.counts.astype(np.uint32)  # decompressing the histograms dominates a report
        np.savez_compressed(buffer, **arrays)
        contents[directory / RECORDS_FILE] = buffer.getvalue()
        outcome = replace(outcome, records_digest=hashlib.sha256(buffer.getbuffer()).hexdigest())
    # The result file is renamed last, so that a cell is either complete or absent.
    contents[directory / RESULT_FILE] = encode_document(replace(outcome, result_id=uuid.uuid4().hex))
    if mask_epochs is not None and not equal_records:
        _remove_other_masks(directory, mask_epochs)
    write_files_atomically(contents)
    (directory / FAILURE_FILE).unlink(missing_ok=True)


def read_outcome(directory: Path, *, failure_first: bool = False) -> Outcome:
    """Read a cell's outcome, with the status `missing` if there is none and `damaged` if it fails validation.

    Args:
        directory: The cell's directory.
        failure_first: Prefer a stored failure to a stored result.

    Raises:
        InputError: The file has a newer format.
    """
    names = (FAILURE_FILE, RESULT_FILE) if failure_first else (RESULT_FILE, FAILURE_FILE)
    path = next((directory / name for name in names if (directory / name).exists()), None)
    if path is None:
        return Outcome("missing", "planned, but not finished")
    try:
        outcome = read_document(path, Outcome)
        if outcome.status == "done" and compute_file_digest(directory / RECORDS_FILE) != outcome.records_digest:
            raise ValueError(f"{RECORDS_FILE} does not match its checksum")
    except (OSError, ValueError) as error:
        return Outcome("damaged", f"{type(error).__name__}: {error}")
    return outcome


def read_cell(directory: Path) -> StoredCell | None:
    """Read one cell as it was first requested, or return None if its `cell.json` is unreadable.

    Raises:
        InputError: A file has a newer format.
    """
    try:
        spec = read_document(directory / SPEC_FILE, CellSpec)
    except OSError, ValueError:
        return None
    return StoredCell(directory, spec, read_outcome(directory))


def _hide_rejected_results(
    family: Sequence[StoredCell], requests: Sequence[Request], keep_stale: bool
) -> list[StoredCell]:
    """Report a result as unfinished if the family's latest request found it stale, or if `--force` has replaced it."""
    latest = max(requests, key=lambda request: request.manifest.requested_at).cell
    reasons: dict[str, str] = {}
    result_ids = {cell.outcome.result_id for cell in family if cell.outcome.status in ("done", "not applicable")}
    if result_ids - {*latest.replaced_results}:
        reasons |= dict.fromkeys(latest.replaced_results, "a shorter run with --force replaced it")
    if not keep_stale:
        reasons |= dict.fromkeys(latest.stale_results, "a file or an environment variable that it read has changed")
    cells = []
    for cell in family:
        if reason := reasons.get(cell.outcome.result_id):
            outcome = read_outcome(cell.directory, failure_first=True)
            outcome = outcome if outcome.status == "failed" else Outcome("missing", reason)
            cell = replace(cell, outcome=replace(outcome, result_id=cell.outcome.result_id))
        cells.append(cell)
    return cells


def read_cells(results_directory: Path, *, keep_stale: bool = False) -> tuple[list[StoredCell], list[Path]]:
    """Read every cell of a results directory, with the requests of its manifests applied.

    Args:
        results_directory: The directory that holds `cells/`.
        keep_stale: Keep the results whose dependencies had changed at the latest request.

    Returns:
        The cells, and the paths of cell directories and manifests that are too damaged to identify.

    Raises:
        InputError: A file has a newer format.
    """
    requests_by_key, unreadable = read_requests(results_directory)
    families = defaultdict(list)
    for directory in sorted((results_directory / "cells").glob("[!.]*/")):
        if cell := read_cell(directory):
            spec = apply_requests(cell.spec, requests_by_key.get(cell.spec.key, ()))
            families[spec.family].append(replace(cell, spec=spec))
        elif any(directory.glob("*.json")):
            unreadable.append(directory)
    cells = []
    for family in families.values():
        requests = [request for cell in family for request in requests_by_key.get(cell.spec.key, ())]
        cells += _hide_rejected_results(family, requests, keep_stale) if requests else family
    return sorted(cells, key=lambda cell: cell.directory), unreadable
