"""The datasets that one command has opened."""

from pathlib import Path

lazy from tta_bench.data.dataset import Dataset
lazy from tta_bench.data.lookup import open_dataset


class DatasetCache:
    """Lists each dataset's files once, for both the quick checks and the planner."""

    def __init__(self) -> None:
        self._datasets: dict[tuple[str, Path | None], Dataset] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A job in another process lists the files itself, which keeps its pickle small.
        return DatasetCache, ()

    def get_dataset(self, name: str | Path, data_root: Path | None) -> Dataset:
        """Return a registered or directory dataset, and raise `InputError` if it cannot be opened."""
        key = (str(name), data_root)
        if key not in self._datasets:
            self._datasets[key] = open_dataset(*key)
        return self._datasets[key]
