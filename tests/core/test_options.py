import random
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest

from tta_bench import InputError
from tta_bench.core.options import NoOptions, build_options, convert_value


@dataclass(frozen=True)
class BaseOptions:
    lr: float = 0.001


class UndecoratedOverride(BaseOptions):
    lr: float = 0.5


class UndecoratedUnannotatedOverride(BaseOptions):
    lr = 0.5


class UndecoratedNewField(NoOptions):
    momentum: float = 0.5


@dataclass(frozen=True)
class DecoratedOverUndecorated(UndecoratedOverride):
    momentum: float = 0.5


@dataclass(frozen=True)
class UnannotatedOverride(BaseOptions):
    lr = 0.5


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (UndecoratedOverride, "must be decorated with @dataclass"),
        (UndecoratedUnannotatedOverride, "must be decorated with @dataclass"),
        (UndecoratedNewField, "must be decorated with @dataclass"),
        (DecoratedOverUndecorated, "must be decorated with @dataclass"),
        (UnannotatedOverride, r"mine\.lr overrides an inherited option without a type annotation"),
    ],
)
def test_declaration_that_dataclasses_ignores_is_refused(schema, message):
    with pytest.raises(InputError, match=message):
        build_options(schema, {}, "mine")


@pytest.mark.parametrize("slots", [False, True])
def test_valid_subclasses_keep_their_defaults(slots):
    @dataclass(frozen=True, slots=slots)
    class Override(BaseOptions):
        lr: float = 0.5

    @dataclass(frozen=True, slots=slots)
    class Extension(BaseOptions):
        momentum: float = 0.9

    class Alias(Override):
        pass

    assert [build_options(schema, {}, "mine").lr for schema in (Override, Extension, Alias)] == [0.5, 0.001, 0.5]


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        (".5", float, 0.5),
        ("5.", float, 5.0),
        ("+3E-7", float, 3e-7),
        (1, float, 1.0),
        (np.float64(0.25), float, 0.25),
        ("007", int, 7),
        (" 1_000 ", int, 1000),
        (np.int64(3), int, 3),
        (str(2**62 + 1), int, 2**62 + 1),
        ("TRUE", bool, True),
        (0, bool, False),
        ("None", float | None, None),
        ("none", str, "none"),
        ("null", str | None, "null"),
        ("2", Literal[1, 2, "all"], 2),
    ],
)
def test_accepted_values(value, annotation, expected):
    converted = convert_value(value, annotation, "name")
    assert converted == expected and type(converted) is type(expected)


@pytest.mark.parametrize(
    ("value", "annotation"),
    [("1.5", int), (True, int), (True, float), ("inf", float), ("1e999", float), ("0,5", float), (2, bool), (3, str)],
)
def test_refused_values(value, annotation):
    with pytest.raises(InputError, match=f"name must be .*, not '{value}'"):
        convert_value(value, annotation, "name")


def test_floats_are_converted_exactly():
    generator = random.Random(0)
    for value in (generator.uniform(-1, 1) * 10 ** generator.randint(-30, 30) for _ in range(500)):
        assert convert_value(repr(value), float, "name") == convert_value(value, float, "name") == value
