"""Text for display."""

import inspect


def make_printable(text: str) -> str:
    """Replace line breaks with spaces, and the control characters that a terminal obeys or XML rejects with `?`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else " " if char.isspace() else "?" for char in text)


def get_summary_line(entry: object) -> str:
    """Return the first line of the docstring of a registered class or function."""
    return (inspect.getdoc(entry) or "").partition("\n")[0]
