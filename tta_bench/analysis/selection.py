"""Selects the cells to report: the latest request per label, and the largest `epochs` per family."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tta_bench.core.dependencies import Dependency, DependencyKey, have_conflict
from tta_bench.core.hashing import compute_digest
from tta_bench.store.cells import StoredCell
from tta_bench.store.context import Context, qualify_duplicate_names


def _get_request_time(cell: StoredCell) -> float:
    return cell.spec.requested_at


def _merge_family(family: Sequence[StoredCell]) -> list[StoredCell]:
    """Let the longest finished run serve the shorter ones. A longer run that is unfinished stays visible."""
    requested_epochs = {count for cell in family for count in cell.spec.requested_epochs}
    newest = max(family, key=_get_request_time).spec
    finished = [cell for cell in family if cell.outcome.status == "done"]
    longest = [
        max(cells, key=lambda cell: (cell.spec.epochs, cell.spec.requested_at)) for cells in (finished, family) if cells
    ]
    merged = []
    for cell in longest:
        if counts := sorted(count for count in requested_epochs if count <= cell.spec.epochs):
            spec = replace(
                cell.spec, requested_epochs=tuple(counts), requested_at=newest.requested_at, context=newest.context
            )
            merged.append(replace(cell, spec=spec))
            requested_epochs -= set(counts)
    return merged


def _find_conflicting_cells(cells: Iterable[StoredCell]) -> list[StoredCell]:
    """Find each cell that read other contents than a newer cell of its family, or of its source model.

    The `source` method reads nothing, so the dependencies of its cells are those of the backbone.
    """
    newest_first = sorted(cells, key=_get_request_time, reverse=True)
    backbone_keys: dict[str, set[DependencyKey]] = defaultdict(set)
    for cell in newest_first:
        if not cell.spec.epochs:
            backbone_keys[cell.spec.context.model_digest] |= {item.key for item in cell.outcome.dependencies}
    by_family: dict[str, set[Dependency]] = defaultdict(set)
    by_model: dict[str, set[Dependency]] = defaultdict(set)
    conflicting = []
    for cell in newest_first:
        if dependencies := cell.outcome.dependencies:
            family, model = cell.spec.family, cell.spec.context.model_digest
            of_backbone = [dependency for dependency in dependencies if dependency.key in backbone_keys[model]]
            if have_conflict(dependencies, by_family[family], match_file_names=True) or have_conflict(
                of_backbone, by_model[model]
            ):
                conflicting.append(cell)
                continue
            by_family[family].update(dependencies)
            by_model[model].update(of_backbone)
    return conflicting


def select_current_cells(cells: Iterable[StoredCell]) -> tuple[list[StoredCell], list[StoredCell]]:
    """Split `cells` into the current ones and the superseded ones.

    Changed data or a changed source model supersedes every cell that used the old one, since none of them can be
    compared with the new `source` cell. Current cells with equal context keys share one context.
    """
    cells = list(cells)
    superseded = _find_conflicting_cells(cells)
    superseded_ids = set(map(id, superseded))
    families = defaultdict(list)
    for cell in cells:
        if id(cell) not in superseded_ids:
            families[cell.spec.family].append(cell)
    merged = (cell for family in families.values() for cell in _merge_family(family))
    newest_first = sorted(merged, key=_get_request_time, reverse=True)
    qualified_contexts = qualify_duplicate_names([cell.spec.context for cell in newest_first])
    contexts: dict[str, Context] = {}
    comparison_keys: dict[object, str] = {}
    context_keys: dict[object, str] = {}
    family_keys: dict[object, str] = {}
    current = []
    for cell, qualified_context in zip(newest_first, qualified_contexts, strict=True):
        key, family = cell.spec.context.key, cell.spec.family
        context = contexts.setdefault(key, qualified_context)
        if (
            comparison_keys.setdefault(context.comparison_labels, context.comparison_key) == context.comparison_key
            and context_keys.setdefault(context.labels, key) == key
            and family_keys.setdefault((key, cell.spec.labels), family) == family
        ):
            current.append(replace(cell, spec=replace(cell.spec, context=context)))
        else:
            superseded.append(cell)
    return sorted(current, key=lambda cell: cell.directory.name), superseded


def _compute_dependency_digests(cells: Sequence[StoredCell]) -> list[str]:
    """Group each method's cells by compatible dependencies, and return a digest of each cell's group.

    The group of the method's newest cell has an empty digest.
    """
    # By method: each group's digest, and its dependencies by scope.
    groups: dict[str, list[tuple[str, dict[str, set[Dependency]]]]] = defaultdict(list)
    digests = [""] * len(cells)
    for index, cell in sorted(enumerate(cells), key=lambda item: item[1].spec.requested_at, reverse=True):
        spec, dependencies = cell.spec, cell.outcome.dependencies
        if not dependencies or not spec.epochs:
            continue
        # With equal options and source model, files of one name are one input, even in different directories.
        scope = compute_digest({**spec.options, "lr": None}, spec.context.model_digest)
        candidates = groups[spec.method_name]
        for group in candidates:
            digest, members = group
            if not any(
                have_conflict(dependencies, others, match_file_names=other_scope == scope)
                for other_scope, others in members.items()
            ):
                break
        else:
            digest = compute_digest([dependency.digest for dependency in dependencies]) if candidates else ""
            members = {}
            candidates.append((digest, members))
        members.setdefault(scope, set()).update(dependencies)
        digests[index] = digest
    return digests


def mark_outdated(cells: list[StoredCell]) -> list[StoredCell]:
    """Mark the cells that ran before their method's code or dependencies changed, so that they get separate rows."""
    newest_last = sorted((cell.spec for cell in cells), key=lambda spec: spec.requested_at)
    code_digests = {spec.method_name: spec.code_digest for spec in newest_last}
    # The same code may have been given other source images, and seeds of the two must not be averaged.
    versions = {(spec.context.comparison_key, spec.label): spec.version for spec in newest_last}
    marked = []
    for cell, dependency_digest in zip(cells, _compute_dependency_digests(cells), strict=True):
        spec = cell.spec
        is_edited = spec.epochs > 0 and spec.code_digest != code_digests[spec.method_name]
        outdated = (
            is_edited or bool(dependency_digest) or spec.version != versions[spec.context.comparison_key, spec.label]
        )
        marked.append(replace(cell, spec=replace(spec, outdated=outdated, dependency_digest=dependency_digest)))
    return marked
