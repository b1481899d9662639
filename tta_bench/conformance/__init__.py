"""The rules that `check` runs."""
