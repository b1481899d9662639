"""Content digests and derived seeds."""

import hashlib
import json
import time
from functools import lru_cache
from pathlib import Path

# The coarsest timestamp resolution of common file systems.
_TIMESTAMP_RESOLUTION_SECONDS = 2


def compute_file_digest(path: Path) -> str:
    """Compute the SHA-256 of the file at `path`. Raises `OSError` if it cannot be read."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=65536)
def _compute_digest_once(path: Path, signature: tuple[int, ...]) -> str:
    return compute_file_digest(path)


def compute_cached_file_digest(path: Path) -> str:
    """Compute the SHA-256 of the file at `path`, reading it again only if its status has changed."""
    status = path.stat()
    if time.time() - status.st_ctime < _TIMESTAMP_RESOLUTION_SECONDS:  # A second edit could have the same timestamp.
        return compute_file_digest(path)
    signature = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _compute_digest_once(path, signature)


def compute_digest(*values: object) -> str:
    """Compute the SHA-256 of JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def derive_seed(*values: object) -> int:
    """Derive a 60-bit seed from `values` alone, so that neither execution order nor resuming changes a draw."""
    return int(compute_digest(*values)[:15], 16)
