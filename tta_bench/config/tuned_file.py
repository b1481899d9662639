"""The config file that `tune` writes. Its first line holds a checksum, by which an edit is detected."""

from pathlib import Path

from tta_bench.config.assignments import Assignments
from tta_bench.config.files import format_toml
from tta_bench.config.settings import Settings
from tta_bench.core.files import write_atomically
from tta_bench.core.hashing import compute_digest
from tta_bench.core.outputs import check_replaceable
from tta_bench.core.text import make_printable

# They apply to the search alone, and not to the runs that use its result.
_OMITTED_SETTINGS = ("split", "limit", "force")


def _add_checksum_line(body: str) -> str:
    return f"# Written by `tta-bench tune`, checksum {compute_digest(body)[:16]}.\n{body}"


def _is_unedited(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace")
    return text == _add_checksum_line(text.partition("\n")[2])


def check_tuned_config_replaceable(path: Path, *, force: bool) -> None:
    """Raise `InputError` if `path` exists and is not an unedited output of `tune`, unless `force` is true."""
    check_replaceable(path, _is_unedited, force=force)


def write_tuned_config(path: Path, settings: Settings, assignments: Assignments, description: str) -> None:
    """Write `settings`, with the tuned `assignments` as its `set`, as a config file for `run`.

    `description` becomes a comment.

    Raises:
        InputError: `path` may not be replaced.
    """
    check_tuned_config_replaceable(path, force=settings.force)
    owners = {"train", *settings.methods, *settings.effective_backbones, *(["views"] if settings.controls else [])}
    values = {"methods": settings.methods} | settings.get_changed_values()
    values["set"] = {owner: options for owner, options in assignments.items() if owner in owners}
    toml = format_toml({name: value for name, value in values.items() if name not in _OMITTED_SETTINGS})
    write_atomically(path, _add_checksum_line(f"# {make_printable(description)}\n{toml}"))
