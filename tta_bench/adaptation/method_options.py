"""Construction of a registered method's options."""

from collections.abc import Mapping
from typing import Any

from tta_bench.adaptation.adapter import Adapter
from tta_bench.core.errors import InputError
from tta_bench.core.options import build_options
from tta_bench.core.registry import METHODS


def build_method_options(name: str, values: Mapping[str, object]) -> Any:
    """Return the `Options` of the method `name`, with `values` over its defaults. Raise InputError for bad input."""
    method = METHODS.get(name)
    if not (isinstance(method, type) and issubclass(method, Adapter)):
        raise InputError(f"The method '{name}' must be a subclass of tta_bench.Adapter.")
    return build_options(method.Options, values, name)
