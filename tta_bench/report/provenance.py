"""Tables of the inputs, the hardware and the citations behind the results."""

from collections import Counter

from tta_bench.analysis.cost import get_timing_environment
from tta_bench.analysis.grouping import group_by
from tta_bench.analysis.study import Study
from tta_bench.report.labels import format_description, format_timing_environment
from tta_bench.report.writers import Table


def build_provenance_tables(study: Study) -> list[Table]:
    """Build the provenance tables of `study` that have rows."""
    tables = (_build_input_table(study), _build_hardware_table(study), _build_citation_table(study))
    return [table for table in tables if table.rows]


def _build_input_table(study: Study) -> Table:
    rows = []
    for comparison in study.comparisons:
        context = comparison.context
        digests = (context.data_digest[:16], context.model_digest[:16])
        rows.append((context.dataset, context.backbone, format_description(comparison), *digests))
    header = ["Dataset", "Backbone", "Images and model", "Data digest", "Model digest"]
    return Table("inputs", "Data and source models", "", header, list(dict.fromkeys(rows)), tuple(range(len(header))))


def _build_hardware_table(study: Study) -> Table:
    cell_counts = Counter(
        (
            format_timing_environment(get_timing_environment(cell.outcome)),
            cell.outcome.arithmetic or "not recorded",
            ", ".join(f"{name} {version}" for name, version in cell.outcome.versions.items()),
        )
        for cell in study.cells
        if cell.outcome.status == "done"
    )
    rows = [[*values, str(count)] for values, count in cell_counts.items()]
    header = ["Hardware", "Arithmetic", "Versions", "Cells"]
    return Table("machines", "Hardware and versions", "", header, rows, (0, 1, 2))


def _build_citation_table(study: Study) -> Table:
    specs_by_citation = group_by((cell.spec for cell in study.cells if cell.spec.citation), lambda spec: spec.citation)
    rows = [
        [", ".join(sorted({spec.method_name for spec in specs})), citation]
        for citation, specs in specs_by_citation.items()
    ]
    return Table("citations", "Citations", "", ["Method", "Source"], sorted(rows), (0, 1))
