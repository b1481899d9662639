"""Creation of a session from image files, and timing of its calls."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from tta_bench.adaptation.adapter import Adapter, overrides_hook
from tta_bench.backends.devices import to_batch
from tta_bench.core.errors import NotApplicable
from tta_bench.core.hashing import derive_seed
from tta_bench.core.sizes import ImageSize
from tta_bench.data.images import read_image
from tta_bench.engine.cost import read_cost
from tta_bench.engine.session import Session
from tta_bench.engine.source_model import SourceModel


def start_session(
    source: SourceModel, method: type[Adapter], options: Any, seed: int, source_images: Sequence[Path], size: ImageSize
) -> Session:
    """Return a session that is prepared on `source_images`, resized to `size`, and reset.

    Raises:
        NotApplicable: The method says so, or needs source images and there are none.
    """
    session = Session(source, method, options, seed)
    if overrides_hook(method, "prepare"):
        if not source_images:
            raise NotApplicable("it needs source images, and there are none: name them with --train-on")
        shuffled = sorted(source_images, key=lambda path: derive_seed(path.stem))
        session.prepare(to_batch([read_image(path, size)], source.device) for path in shuffled)
    session.reset()
    return session


def measure_seconds_per_image(session: Session, images: Tensor) -> tuple[float, float]:
    """Return the eager seconds per image of one step, 0 for a method without steps, and of one prediction."""
    for _ in range(2):  # the first round is the warm-up
        step, prediction = session.adapt(images, 0), session.predict(images, 0)[1]
    step_seconds = 0 if session.is_stateless else read_cost([step]).seconds
    return step_seconds / len(images), read_cost([prediction]).seconds / len(images)
