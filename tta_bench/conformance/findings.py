"""The result of one conformance rule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One rule's result. Only "failed" fails the check: a correct method can get a "note"."""

    rule: str
    status: Literal["ok", "failed", "skipped", "note"]
    detail: str = ""  # the cause, and what to change

    def __str__(self) -> str:
        status = "FAILED" if self.status == "failed" else self.status
        line = f"{status:8}{self.rule}"
        return f"{line}: {self.detail}" if self.detail else line


_STATUSES_BY_SEVERITY = ("ok", "skipped", "note", "failed")


def merge_findings(first: Sequence[Finding], second: Sequence[Finding], prefix: str) -> list[Finding]:
    """Return the more severe finding for each rule of `second`, which has all the rules of `first`.

    The detail of a finding that is more severe in `second` starts with `prefix`.
    """
    first_by_rule = {finding.rule: finding for finding in first}

    def select_finding(finding: Finding) -> Finding:
        other = first_by_rule.get(finding.rule, finding)
        if _STATUSES_BY_SEVERITY.index(other.status) >= _STATUSES_BY_SEVERITY.index(finding.status):
            return other
        return replace(finding, detail=finding.detail and prefix + finding.detail)

    return list(map(select_finding, second))
