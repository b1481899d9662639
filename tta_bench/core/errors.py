"""The exceptions that reach users, and the messages that they share."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Invalid arguments or input files. The message names the cause and the fix."""


class NotApplicable(Exception):
    """Raised by a method's `setup` when it cannot apply to the model, with the reason."""


class WorkerError(Exception):
    """A worker's task raised, or its process died. `details` holds the traceback."""

    def __init__(self, cause: str, details: str = "") -> None:
        super().__init__(cause)
        self.details = details


def create_unknown_name_error(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Create the error for a `name` of some `kind` that is not in `known`, suggesting the closest match."""
    names = sorted(known)
    matches = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean '{matches[0]}'?" if matches else ""
    return InputError(f"Unknown {kind} '{name}'.{hint} Known: {', '.join(names) or 'none'}.")
