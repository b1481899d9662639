"""docs/api.md has the signature of every public name. To rewrite it, run this file as a script."""

import inspect
import re
from pathlib import Path

import pytest

import tta_bench

annotationlib = pytest.importorskip("annotationlib")

REFERENCE_FILE = Path(__file__).parents[1] / "docs" / "api.md"
CLASSES_WITH_MEMBERS = ("AdaptedModel", "Adapter", "BlendedStatistics", "LowFrequencies", "Views", "Weights")
SECTIONS = {
    "Commands": ("api.", "config."),
    "The wrapped model": ("engine.",),
    "Datasets and models": ("data.", "models."),
    "Plugins and errors": ("core.",),
    "Methods and their parts": ("adaptation.",),
}
INTRODUCTION = """# API reference

Everything that `tta_bench` exports. `help(tta_bench.NAME)` adds each one's arguments, shapes and exceptions.
[Your own loop](library.md), [Extending](extending.md) and [Running a sweep](running.md#from-python) show them in use.
`python tests/test_api_reference.py` writes this page from the code.
"""


def list_entries(name):
    """Return the export, then its public members, by qualified name."""
    value = getattr(tta_bench, name)
    members = [key for key in vars(value) if not key.startswith("_")] if name in CLASSES_WITH_MEMBERS else []
    functions = {f"{name}.{key}": getattr(value, key) for key in members if inspect.isroutine(getattr(value, key))}
    return {name: value} | functions


def format_signature(name, value):
    if isinstance(value, type) and issubclass(value, Exception):
        return f"class {name}(Exception)"
    signature = inspect.signature(value, annotation_format=annotationlib.Format.STRING)
    signature = signature.replace(parameters=[item for item in signature.parameters.values() if item.name != "self"])
    if isinstance(value, type):
        name, signature = f"class {name}", signature.replace(return_annotation=signature.empty)
    return name + signature.format(max_width=116 - len(name), quote_annotation_strings=False)


def format_reference():
    parts = [INTRODUCTION]
    for title, packages in SECTIONS.items():
        parts.append(f"## {title}\n")
        for name in sorted(tta_bench.__all__, key=str.lower):
            if getattr(tta_bench, name).__module__.removeprefix("tta_bench.").startswith(packages):
                parts.append(f"### {name}\n")
                for entry_name, value in list_entries(name).items():
                    summary = inspect.getdoc(value).partition("\n")[0]
                    parts.append(f"```\n{format_signature(entry_name, value)}\n```\n\n{summary}\n")
    return "\n".join(parts)


def test_the_reference_has_every_signature_and_no_other():
    entries = [entry for name in tta_bench.__all__ for entry in list_entries(name).items()]
    documented = re.findall(r"```\n(.*?)\n```\n\n", REFERENCE_FILE.read_text(), re.DOTALL)
    assert set(documented) == {format_signature(*entry) for entry in entries}, f"run: python {__file__}"


if __name__ == "__main__":
    REFERENCE_FILE.write_text(format_reference())
