"""Converts between stored JSON documents and the dataclasses of `schema`, migrating older formats on reading.

To rename a field, add its old name to `_STORED_KEYS`. To change what is stored, raise `FORMAT` and add a migration.
"""

import json
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from tta_bench.core.errors import InputError
from tta_bench.core.hashing import compute_digest
from tta_bench.store.context import Context
from tta_bench.store.schema import CellRequest, CellSpec, Outcome

FORMAT = 2

type Document = dict[str, Any]

# The stored key of each field whose name differs from it. None marks a field that is not stored.
_STORED_KEYS: dict[type, dict[str, str | None]] = {
    Context: {"threshold": "cut"},
    CellSpec: {
        "changed_options": "changed",
        "requested_epochs": "shown",
        "control_of": "twin_of",
        "requested_at": "requested",
        "outdated": None,
        "dependency_digest": None,
    },
    CellRequest: {"requested_epochs": "shown"},
    Outcome: {"trained_fraction": "trained_share", "examples": "pictures"},
}


def _migrate_format_1(schema: type, document: Document) -> Document:
    """Give a result an id. The other keys that format 2 adds have defaults that hold for format 1."""
    return {**document, "result_id": compute_digest(document)[:32]} if schema is Outcome else document


# Each migration converts a document from the format that is its key to the next.
_MIGRATIONS: dict[int, Callable[[type, Document], Document]] = {1: _migrate_format_1}


@cache
def _list_stored_fields(schema: type) -> list[tuple[str, str, Any]]:
    """List the name, the stored key and the type of each stored field of the dataclass `schema`."""
    keys, annotations = _STORED_KEYS.get(schema, {}), get_type_hints(schema)
    names = [field.name for field in fields(schema)]
    return [(name, key, annotations[name]) for name in names if (key := keys.get(name, name))]


def _encode_value(value: Any) -> Any:
    if is_dataclass(value):
        schema: type = type(value)
        return {key: _encode_value(getattr(value, name)) for name, key, _ in _list_stored_fields(schema)}
    return [*map(_encode_value, value)] if isinstance(value, tuple) else value


def _rename_to_fields(value: Any, annotation: Any) -> Any:
    """Replace stored keys by field names at every level, and drop unknown keys."""
    if isinstance(value, list) and get_origin(annotation) is tuple:
        return [_rename_to_fields(item, get_args(annotation)[0]) for item in value]
    schema: Any = next(filter(is_dataclass, (annotation, *get_args(annotation))), None)
    if not schema or not isinstance(value, dict) or get_origin(annotation) is dict:
        return value
    return {
        name: _rename_to_fields(value[key], hint) for name, key, hint in _list_stored_fields(schema) if key in value
    }


def encode_document(value: object) -> str:
    """Encode a dataclass of `schema` as JSON in the current format, with a checksum."""
    document = _encode_value(value)
    return json.dumps({"format": FORMAT, **document, "checksum": compute_digest(document)}, indent=1) + "\n"


def read_document[T](path: Path, schema: type[T]) -> T:
    """Read the JSON file at `path`, in any format up to `FORMAT`, as the dataclass `schema`.

    Raises:
        InputError: The file has a newer format.
        OSError: The file cannot be read.
        ValueError: The file is malformed, or does not match its checksum.
    """
    document = json.loads(path.read_bytes())
    version = document.pop("format", None) if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{path.name} has no valid format number")
    if version > FORMAT:
        raise InputError(
            f"{path} has results format {version}, and this release reads up to {FORMAT}. Upgrade tta-bench."
        )
    if document.pop("checksum", None) != compute_digest(document):
        raise ValueError(f"{path.name} does not match its checksum")
    for source_version in range(version, FORMAT):
        document = _MIGRATIONS[source_version](schema, document)
    try:
        return msgspec.convert(_rename_to_fields(document, schema), schema)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path.name} is invalid: {error}") from error
