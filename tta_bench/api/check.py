"""`check`: tests a method against the rules of the `Adapter` interface."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tta_bench.config.assignments import Assignments, parse_owner_assignments
from tta_bench.config.settings import check_device
from tta_bench.conformance.findings import Finding, merge_findings
from tta_bench.core.errors import InputError, NotApplicable
from tta_bench.core.plugins import PluginFiles, load_plugins
from tta_bench.core.registry import METHODS
from tta_bench.core.sizes import ImageSize
lazy from tta_bench.adaptation.method_options import build_method_options
lazy from tta_bench.backends.devices import resolve_device
lazy from tta_bench.conformance.fixtures import IMAGE_SIZE, MULTICLASS_IMAGE_SIZE, MULTICLASS_TASK, create_source_model
lazy from tta_bench.conformance.rules import MethodChecker
lazy from tta_bench.engine.session import Session
lazy from tta_bench.engine.source_model import SourceModel, load_source_model
lazy from tta_bench.models.checkpoint import read_checkpoint_info


def check(
    method: str,
    *,
    plugin: PluginFiles = (),
    set: Assignments | Sequence[str] = (),
    checkpoint: str | Path | None = None,
    device: str = "auto",
) -> list[Finding]:
    """Test a method on generated images, and return one finding per rule.

    Args:
        method: A registered method.
        plugin: Python files to load first.
        set: Options of the method, as in `--set`.
        checkpoint: The source model, which decides the task. None is a small binary network, and also a multi-class
            one if the method declares `supports_multiclass`.
        device: auto, cpu, cuda or cuda:N.

    Raises:
        InputError: An argument is invalid, or the method is not applicable to the model.
    """
    check_device(device)
    load_plugins(plugin)
    METHODS.check_name(method)
    assignments = parse_owner_assignments([method], set)

    options, device = build_method_options(method, assignments.get(method, {})), resolve_device(device)
    method_class = METHODS.get(method)

    def run_rules(source: SourceModel, size: ImageSize, model_name: object) -> list[Finding]:
        try:
            session = Session(source, method_class, options, seed=0)
            return MethodChecker(session, size, is_baseline=method == "source").run_rules()
        except NotApplicable as error:
            raise InputError(
                f"{method} is not applicable to {model_name}: {error}. Give a --checkpoint that it applies to."
            ) from error

    if checkpoint:
        size = read_checkpoint_info(Path(checkpoint)).size
        return run_rules(load_source_model(Path(checkpoint), size, device), size, checkpoint)
    findings = run_rules(create_source_model(device), IMAGE_SIZE, "the built-in network")
    tasks = "on binary tasks only, since it does not declare `supports_multiclass = True`"
    if method_class.supports_multiclass:
        source = create_source_model(device, is_multiclass=True)
        multiclass_findings = run_rules(source, MULTICLASS_IMAGE_SIZE, "the built-in multi-class network")
        prefix = f"with {MULTICLASS_TASK.class_count} classes and non-square images, "
        findings, tasks = merge_findings(findings, multiclass_findings, prefix), "on binary and multi-class tasks"
    return [replace(findings[0], detail=findings[0].detail or tasks), *findings[1:]]
