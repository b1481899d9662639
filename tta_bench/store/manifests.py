"""Manifests: one file per distinct invocation, which says what it requested, so that `cell.json` never changes."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tta_bench.core.files import write_atomically
from tta_bench.core.hashing import compute_digest
from tta_bench.store.codec import encode_document, read_document
from tta_bench.store.schema import CellRequest, CellSpec, Manifest, PaperLink

MANIFEST_DIRECTORY = "manifests"


@dataclass(frozen=True)
class Request:
    """One entry of a manifest."""

    manifest: Manifest
    cell: CellRequest


def write_manifest(
    results_directory: Path,
    specs: Sequence[CellSpec],
    requested_at: float,
    stale_results: Mapping[str, Collection[str]],
    replaced_results: Mapping[str, Collection[str]],
) -> None:
    """Record a request for `specs`. The file is named by the request, so that a repeat replaces it.

    Args:
        results_directory: The directory that holds `cells/`.
        specs: The requested cells, each with the `epochs` of the stored cell that serves it.
        requested_at: The time of the request, in seconds since 1970.
        stale_results: By family, the ids of results whose dependencies have changed.
        replaced_results: By family, the ids of results that `--force` replaces.

    Raises:
        WriteError: The file could not be written.
    """
    indices = {context: index for index, context in enumerate(dict.fromkeys(spec.context for spec in specs))}
    cells = [
        CellRequest(spec.key, indices[spec.context], spec.requested_epochs, spec.command, spec.paper) for spec in specs
    ]
    name = compute_digest(encode_document(Manifest(0.0, tuple(indices), tuple(cells))))[:16]
    cells = [
        replace(
            cell,
            stale_results=tuple(sorted(stale_results.get(spec.family, ()))),
            replaced_results=tuple(sorted(replaced_results.get(spec.family, ()))),
        )
        for spec, cell in zip(specs, cells, strict=True)
    ]
    manifest = Manifest(requested_at, tuple(indices), tuple(cells))
    write_atomically(results_directory / MANIFEST_DIRECTORY / f"{name}.json", encode_document(manifest))


def read_requests(results_directory: Path) -> tuple[dict[str, list[Request]], list[Path]]:
    """Read all manifests.

    Returns:
        The requests by cell key, oldest first, and the paths of unreadable manifests.

    Raises:
        InputError: A manifest has a newer format.
    """
    manifests, unreadable = [], []
    for path in sorted((results_directory / MANIFEST_DIRECTORY).glob("[!.]*.json")):
        try:
            manifest = read_document(path, Manifest)
        except OSError, ValueError:
            unreadable.append(path)
            continue
        if all(0 <= cell.context_index < len(manifest.contexts) for cell in manifest.cells):
            manifests.append(manifest)
        else:
            unreadable.append(path)
    requests = defaultdict(list)
    for manifest in sorted(manifests, key=lambda manifest: manifest.requested_at):
        for cell in manifest.cells:
            requests[cell.key].append(Request(manifest, cell))
    return dict(requests), unreadable


def _merge_paper_links(old: PaperLink | None, new: PaperLink | None) -> PaperLink | None:
    """A preset that pairs a cell with no published figure does not undo one that did."""
    return new if new and (new.method or not (old and old.method)) else old


def apply_requests(spec: CellSpec, requests: Sequence[Request]) -> CellSpec:
    """Return `spec` with the labels of its latest request and the epoch counts of all. `requests` is oldest first."""
    for request in requests:
        cell, manifest = request.cell, request.manifest
        spec = replace(
            spec,
            requested_epochs=tuple(sorted({*spec.requested_epochs, *cell.requested_epochs})),
            paper=_merge_paper_links(spec.paper, cell.paper),
        )
        context = manifest.contexts[cell.context_index]
        if manifest.requested_at >= spec.requested_at and context.key == spec.context.key:
            spec = replace(spec, context=context, requested_at=manifest.requested_at, command=cell.command)
    return spec
