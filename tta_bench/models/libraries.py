"""Optional model libraries."""

import importlib
from typing import Any

from tta_bench.core.errors import InputError


def import_library(module_name: str, backbone_name: str) -> Any:
    """Import the library of a backbone. Raise `InputError` with the command that installs it if that fails."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"Backbone {backbone_name!r} needs {module_name}, which failed to import ({error}). "
            f"Run `pip install {module_name.replace('_', '-')}`."
        ) from error
