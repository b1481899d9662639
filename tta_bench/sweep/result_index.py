"""An index of a results directory: which cells of a sweep are cached, and where the others are written."""

import logging
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from filelock import Timeout

from tta_bench.core.errors import InputError
from tta_bench.core.files import convert_write_errors, hold_lock
from tta_bench.metrics.definitions import get_metric
from tta_bench.store.cells import (
    PROGRESS_DIRECTORY,
    RESULT_FILE,
    StoredCell,
    build_directory_name,
    get_masks_directory,
    read_cells,
    write_spec,
)
from tta_bench.store.manifests import MANIFEST_DIRECTORY, write_manifest
from tta_bench.store.schema import CellSpec, Outcome
from tta_bench.store.tracking import are_dependencies_current

log = logging.getLogger("tta_bench")

_LOCK_DIRECTORY = ".locks"


class ResultIndex:
    """The stored cells of one results directory, by family.

    Attributes:
        replaced_results: The ids of the results that `force` excludes from the cache.
    """

    def __init__(
        self,
        out: Path,
        save_masks: bool,
        force: bool = False,
        *,
        metric: str | None = None,
        replaced_results: frozenset[str] = frozenset(),
    ) -> None:
        """Read the results directory `out`.

        Args:
            out: The results directory. It need not exist.
            save_masks: A cell is cached only if its predicted masks are stored too.
            force: No result that exists now is a cache hit, and `request` discards interrupted progress.
            metric: The key that replaces each task's own. A cell is cached only if its records suffice for it.
            replaced_results: Those of the index that submitted this job. Unlike `force`, a job may resume with them.

        Raises:
            InputError: A stored file has a newer format.
        """
        self.out, self.save_masks, self.force = out.absolute(), save_masks, force
        self.metric = metric
        self.read()
        self._accepts_new_results = False
        self._initial_results = {cell.outcome.result_id for cell in self.stored} - {""}
        self.replaced_results = replaced_results | self._initial_results if force else replaced_results

    def read(self) -> None:
        """Read the results directory again."""
        self.stored, self.unreadable = read_cells(self.out, keep_stale=True)
        self.families = defaultdict(list)
        for cell in self.stored:
            self.families[cell.spec.family].append(cell)
        # A result that was replaced stays on disk, where `read_cell` finds it as finished.
        self._hidden_results = {
            cell.outcome.result_id for cell in self.stored if cell.outcome.status in ("missing", "failed")
        } - {""}

    def accept_new_results(self) -> None:
        """Read the directory once the cells have run, and accept every result written since this index was created.

        Their dependencies need not match here: a job may have read a variable or a file that only its node has.
        """
        self.force, self._accepts_new_results = False, True
        self.read()

    def _is_stale(self, outcome: Outcome, spec: CellSpec) -> bool:
        if self._accepts_new_results and outcome.result_id not in self._initial_results:
            return False
        return not are_dependencies_current(outcome.dependencies, spec)

    def _find_stored_cell(self, spec: CellSpec) -> StoredCell | None:
        return next((cell for cell in self.families[spec.family] if cell.spec.epochs == spec.epochs), None)

    def get_cell_directory(self, spec: CellSpec) -> Path:
        """Return the cell's directory. A cell that was stored under other labels keeps its directory."""
        stored = self._find_stored_cell(spec)
        return stored.directory if stored else self.out / "cells" / build_directory_name(spec)

    def needs_distances(self, spec: CellSpec) -> bool:
        """Return whether the cell's metric needs boundary distances, which a cell computes only then."""
        return get_metric(self.metric, spec.context.task).optional_field == "hd95"

    def is_cache_hit(self, stored: StoredCell | None, spec: CellSpec) -> bool:
        """Return whether `stored`, a cell of the same family, holds what running `spec` now would give."""
        if stored is None or stored.spec.epochs < spec.epochs:
            return False
        outcome = stored.outcome
        if outcome.result_id in self.replaced_results or outcome.result_id in self._hidden_results:
            return False
        has_masks = not self.save_masks or all(
            get_masks_directory(stored.directory, epoch).is_dir() for epoch in spec.requested_epochs
        )
        is_complete = outcome.status == "not applicable" or (
            outcome.status == "done" and has_masks and (not self.needs_distances(spec) or stored.has_distances())
        )
        return is_complete and not self._is_stale(outcome, spec)

    def find_cached_cell(self, spec: CellSpec) -> StoredCell | None:
        """Find a stored cell that is a cache hit for `spec`."""
        return next((cell for cell in self.families[spec.family] if self.is_cache_hit(cell, spec)), None)

    def extend_epochs(self, spec: CellSpec) -> CellSpec:
        """Return `spec`, lengthened to its family's longest result if distances are needed, as tables read that one."""
        if not self.needs_distances(spec):
            return spec
        finished = (cell.spec.epochs for cell in self.families[spec.family] if cell.outcome.status == "done")
        return replace(spec, epochs=max([spec.epochs, *finished]))

    def lock_cell(self, spec: CellSpec, *, timeout: float = -1) -> AbstractContextManager[None]:
        """Return a context manager that holds the cell's lock. See `hold_lock` for `timeout` and the exceptions."""
        return hold_lock(self.out / _LOCK_DIRECTORY / spec.key[:16], timeout=timeout)

    def discard_progress(self, specs: Iterable[CellSpec]) -> None:
        """Delete the journals of interrupted runs of `specs`, except those that another command is running."""
        for spec in specs:
            if (directory := self.get_cell_directory(spec) / PROGRESS_DIRECTORY).exists():
                with suppress(Timeout), self.lock_cell(spec, timeout=0), convert_write_errors(directory):
                    shutil.rmtree(directory)

    def request(self, specs: Sequence[CellSpec]) -> list[Path]:
        """Record in a manifest that `specs` are requested, so that tables show them, and create the missing cells.

        Returns:
            The directory of each cell.

        Raises:
            InputError: The results directory contains a link, or cannot be written or locked.
        """
        self.prepare_output_directory()
        with hold_lock(self.out / _LOCK_DIRECTORY / "requests"):
            self.read()
            if self.force:
                self.discard_progress(specs)
            # Later than any stored request, even one from a machine whose clock runs ahead.
            requested_at = max([time.time(), *(cell.spec.requested_at + 1e-3 for cell in self.stored)])
            cached_cells = [self.find_cached_cell(spec) for spec in specs]
            pairs = list(zip(specs, cached_cells, strict=True))
            directories = [cell.directory if cell else self._create_cell(spec, requested_at) for spec, cell in pairs]
            served_specs = [replace(spec, epochs=cell.spec.epochs) if cell else spec for spec, cell in pairs]
            if specs:
                write_manifest(self.out, served_specs, requested_at, *self._list_rejected_results(specs))
            return directories

    def _list_rejected_results(self, specs: Sequence[CellSpec]) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
        """List, by family, the ids of stale results and the ids of results that `--force` replaces or has replaced."""
        stale, replaced = defaultdict(set), defaultdict(set)
        for spec in specs:
            for outcome in (cell.outcome for cell in self.families[spec.family]):
                if self._is_stale(outcome, spec):
                    stale[spec.family].add(outcome.result_id)
                if outcome.result_id in self.replaced_results or outcome.result_id in self._hidden_results:
                    replaced[spec.family].add(outcome.result_id)
        return stale, replaced

    def _create_cell(self, spec: CellSpec, requested_at: float) -> Path:
        """Write `cell.json` unless it exists, remove a damaged result, and return the cell's directory."""
        stored, directory = self._find_stored_cell(spec), self.get_cell_directory(spec)
        if directory in self.unreadable or (stored and stored.outcome.status == "damaged"):
            log.warning(f"{directory} is damaged, and is run again.")
            # If the lock is held, another command is already running the cell.
            with suppress(Timeout), self.lock_cell(spec, timeout=0), convert_write_errors(directory):
                (directory / RESULT_FILE).unlink(missing_ok=True)
        if not stored:
            write_spec(directory, replace(spec, requested_at=requested_at))
        return directory

    def prepare_output_directory(self) -> None:
        """Create the results directory, and check that it can be written and locked before any long work.

        Raises:
            InputError: It contains a link, which could redirect writes, or it cannot be written or locked.
        """
        lock_directory = self.out / _LOCK_DIRECTORY
        roots = [self.out / "cells", self.out / MANIFEST_DIRECTORY, lock_directory]
        nested = (Path(parent, name) for root in roots for parent, names, _ in os.walk(root) for name in names)
        if link := next(filter(Path.is_symlink, chain(roots, nested, lock_directory.glob("*"))), None):
            raise InputError(f"{link} is a link, and results are never written through one. Copy its target there.")
        with convert_write_errors(f"--out {self.out}"):
            lock_directory.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout), hold_lock(lock_directory / "requests", timeout=0):
            pass
