"""Every name of version 0.1.0 still exists. Add to fixtures/released-names.json at a release, and never remove."""

import dataclasses
import inspect
import json
from functools import reduce
from pathlib import Path

import click
import pytest
import torch
from tiny import build_tiny_detector

import tta_bench
from tta_bench.cli.main import main
from tta_bench.core.registry import METHODS

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED = json.loads((FIXTURES / "released-names.json").read_text())


@pytest.mark.parametrize(("name", "options"), RELEASED["commands"].items(), ids=RELEASED["commands"])
def test_command_has_its_options(name, options):
    command = main.get_command(click.Context(main), name)
    assert set(options) <= {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}


@pytest.mark.parametrize(("name", "parameters"), RELEASED["parameters"].items(), ids=RELEASED["parameters"])
def test_export_has_its_parameters_and_their_positions(name, parameters):
    assert name.partition(".")[0] in tta_bench.__all__
    value = reduce(getattr, name.split("."), tta_bench)
    if parameters:
        positional, _, keyword_only = (names.split() for names in parameters.partition("*"))
        actual = [item for item in inspect.signature(value).parameters.values() if item.name != "self"]
        assert [item.name for item in actual if item.kind < item.VAR_POSITIONAL][: len(positional)] == positional
        assert set(keyword_only) <= {item.name for item in actual}


def list_attributes(name):
    constructor_arguments = {
        "Adapter": (build_tiny_detector(), None),
        "BlendedStatistics": (build_tiny_detector(),),
        "LowFrequencies": (torch.zeros(4, 4), 1),
        "Weights": ([],),
    }
    value = getattr(tta_bench, name)
    instance = value(*constructor_arguments[name]) if name in constructor_arguments else value
    return {*dir(instance), *inspect.get_annotations(value)}


@pytest.mark.parametrize(("name", "attributes"), RELEASED["attributes"].items(), ids=RELEASED["attributes"])
def test_class_has_its_attributes(name, attributes):
    assert set(attributes) <= list_attributes(name)


@pytest.mark.parametrize(("name", "options"), RELEASED["method_options"].items(), ids=RELEASED["method_options"])
def test_method_has_its_options(name, options):
    assert set(options) <= {field.name for field in dataclasses.fields(METHODS.get(name).Options)}


def test_results_have_their_columns():
    assert set(RELEASED["csv_columns"]) <= set(tta_bench.load_results(FIXTURES / "format-1" / "results").columns)
