"""A code digest follows behaviour and values, and ignores presentation."""

import ast
import functools
import linecache
import random
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from tta_bench.core import source_files
from tta_bench.core.code_digest import compute_code_digest
from tta_bench.core.plugins import load_plugin, unload_plugin
from tta_bench.core.registry import METHODS
from tta_bench.core.source_files import compute_source_digest
from tta_bench.core.user_code import MAX_PARSED_MODULES

PLAIN = "class Mine:\n    def predict(self, images):\n        return max(images, VALUE) + 1.5\n"
DOCUMENTED = '''"""A module."""
# A comment.
class Mine:
    """A class."""

    def predict(self, images):
        """A method."""
        return max(
            images,  # Another comment.
            (VALUE),
        ) + 1.50
'''


@pytest.fixture
def load_method(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def load_source(source):
        (tmp_path / "mine.py").write_text(f"{source}\nimport tta_bench\ntta_bench.register_method('mine')(Mine)")
        load_plugin(tmp_path / "mine.py")
        return METHODS.get("mine")

    yield load_source
    unload_plugin(tmp_path / "mine.py")
    for name in [name for name in sys.modules if name.startswith("digest_")]:
        del sys.modules[name]


def compute_notebook_digest(value, source=PLAIN):
    namespace = {"__name__": "notebook", "VALUE": value}
    exec(source, namespace)
    return compute_code_digest(namespace["Mine"]).digest


def test_comments_docstrings_and_formatting_are_ignored(load_method):
    sources = (PLAIN, DOCUMENTED, PLAIN.replace("+", "-"))
    for compute in (
        lambda source: compute_code_digest(load_method(source)).digest,
        lambda source: compute_notebook_digest(1, source),
    ):
        plain, documented, edited = map(compute, sources)
        assert plain == documented != edited


def test_reformatting_the_built_in_methods_keeps_their_source_digests():
    generator = random.Random(0)
    paths = sorted(Path(sys.modules[METHODS.get("tent").__module__].__file__).parent.glob("*.py"))
    assert len(paths) > 10
    for path in paths:
        lines = ast.unparse(ast.parse(path.read_bytes())).splitlines()
        lines.insert(generator.randrange(len(lines) + 1), "# A comment.")
        assert compute_source_digest("\r\n".join(lines).encode()) == compute_source_digest(path.read_bytes())


def create_layer(number):
    layer = torch.nn.LayerNorm(2)
    torch.nn.init.constant_(layer.bias, number)
    return layer


@pytest.mark.parametrize(
    "create_value",
    [
        float,
        create_layer,
        lambda number: Path(f"{number}.txt"),
        lambda number: np.full(3, number),
        lambda number: np.float32(number),
        lambda number: np.random.default_rng(number),
        lambda number: torch.tensor(number, dtype=torch.bfloat16),
        lambda number: types.SimpleNamespace(lock=threading.Lock(), nested={"key": [{number}]}),
        lambda number: functools.partial(max, number),
        lambda number: functools.cache(lambda: number),
        lambda number: torch.no_grad()(lambda *, scale=number: scale),
        lambda number: (torch.sin, torch.cos)[number - 1],
        lambda number: (np.sin, np.cos)[number - 1],
        lambda number: (torch.nn.ReLU, torch.nn.GELU)[number - 1],
    ],
)
def test_a_global_is_hashed_by_value(create_value):
    first, repeat, other = (compute_notebook_digest(create_value(number)) for number in (1, 1, 2))
    assert first == repeat != other


def test_a_lazy_import_is_covered_and_its_first_use_changes_nothing(load_method, tmp_path):
    digests = []
    for operator in "+-":
        (tmp_path / "digest_helper.py").write_text(f"def VALUE():\n    return 2 {operator} 1")
        method = load_method("lazy from digest_helper import VALUE\n" + PLAIN.replace("VALUE", "VALUE()"))
        digests.append(compute_code_digest(method).digest)
        assert method().predict(0) == {"+": 4.5, "-": 2.5}[operator]
        assert compute_code_digest(method).digest == digests[-1]
    assert digests[0] != digests[1]


@pytest.mark.parametrize(
    "source", ["lazy from tta_bench import entropy", "import tta_bench as t\nf = lambda: t.entropy"]
)
def test_helpers_behind_the_lazy_public_api_are_covered(load_method, source):
    for method in (METHODS.get("tent"), load_method(f"{source}\n{PLAIN}")):
        names = {path.name for path, _ in compute_code_digest(method).imported}
        assert "logits.py" in names and "fourier.py" not in names


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_large_library_on_the_search_path_is_not_parsed(load_method, tmp_path, monkeypatch, is_installed):
    (package := tmp_path / "digest_library").mkdir()
    for index in range(MAX_PARSED_MODULES):
        (package / f"module{index}.py").write_text(f"from . import module{index + 1}  # library")
    (package / "__init__.py").write_text("def load():\n    from . import module0  # library")
    if is_installed:
        (tmp_path / "digest_library-1.dist-info").mkdir()
        (tmp_path / "digest_library-1.dist-info" / "RECORD").write_text("digest_library/__init__.py,,\n")
    parsed, parse = [], source_files._parse_source
    monkeypatch.setattr(source_files, "_parse_source", lambda source: parsed.append(source) or parse(source))
    method = load_method(f"from digest_library import load as VALUE\n{PLAIN}")
    before = compute_code_digest(method).digest
    assert parsed and not any(b"# library" in source for source in parsed)
    (package / "module7.py").write_text("edited = True")
    del sys.modules["digest_library"]
    assert (compute_code_digest(method).digest == before) == is_installed


@pytest.mark.filterwarnings("error")
def test_a_plugin_module_has_a_spec(load_method):
    module = sys.modules[load_method(PLAIN).__module__]
    assert module.__spec__.origin == module.__file__
    assert linecache.getline(module.__file__, 1, vars(module)) == "class Mine:\n"


SCRIPT = """
import functools, sys
from dataclasses import dataclass
from pathlib import Path
from tta_bench.core.code_digest import compute_code_digest
from tta_bench.execution.worker import Worker

SCALE, WEIGHTS = {"a": (1, 2.0)}, Path(__file__).parent / "weights"

class Mine:
    @dataclass(frozen=True)
    class Options:
        lr: float = 0.1

    def predict(self, images):
        return SCALE, WEIGHTS, self.adapt(images)

    def adapt(self, images):
        return functools.reduce(max, images)

with Worker() as worker:
    print(compute_code_digest(Mine).digest, worker.call(lambda _, cls: compute_code_digest(cls).digest, print, Mine))
"""


def test_a_class_from_a_script_has_the_same_digest_in_another_process(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    output = subprocess.run([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True, check=True)
    local_digest, worker_digest = output.stdout.split()
    assert local_digest == worker_digest
