"""Sorting of text that contains numbers."""

import re
from functools import lru_cache

# A hyphen after a letter or a digit is part of a name, and not a sign.
_NUMBER_PATTERN = re.compile(r"((?:(?<!\w)-)?\d+(?:\.\d+)?(?:e[-+]?\d+)?)", re.ASCII)


@lru_cache(maxsize=4096)
def get_natural_sort_key(text: str) -> tuple[object, ...]:
    """Return a key that sorts the numbers in `text` by value: `lr=5e-05`, `lr=0.001`, `lr=2`, `lr=10`."""
    parts = _NUMBER_PATTERN.split(text)
    return tuple(float(part) if index % 2 else part for index, part in enumerate(parts)), text
