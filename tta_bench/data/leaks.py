"""Detect leaks: copies of an image, or images of one scene, on both sides of an evaluation."""

import logging
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

from tta_bench.core.errors import InputError
from tta_bench.data.dataset import Dataset, Sample
from tta_bench.data.error_lists import format_names
from tta_bench.data.perceptual_hash import find_similar_hashes
from tta_bench.data.validation import ValidatedSample, validate_samples

logger = logging.getLogger("tta_bench")

# Format-1 checkpoints store the digest prefix alone. Later ones append a colon and the perceptual hash.
_DIGEST_PREFIX_LENGTH = 16
# A published test split may repeat a few training images. More means that the model was trained on that split.
_MAX_OFFICIAL_LEAK_FRACTION = 0.05
_NEAR_DUPLICATE_ADVICE = (
    " Some match without identical pixels. If they are distinct images, such as frames of a stationary camera, set "
    "allow_near_duplicates = true in their dataset.toml."
)


def compute_image_hashes(samples: Sequence[ValidatedSample]) -> list[str]:
    """Return one string per sample for a checkpoint to store: its pixel digest prefix and its perceptual hash."""
    return [f"{sample.pixels_digest[:_DIGEST_PREFIX_LENGTH]}:{sample.perceptual_hash}" for sample in samples]


def _find_copies(samples: Sequence[ValidatedSample], image_hashes: Sequence[str]) -> dict[ValidatedSample, int]:
    """Map each sample that is a copy of a hashed image to that image's index in `image_hashes`."""
    index_by_digest: dict[str, int] = {}
    index_by_perceptual_hash: dict[str, int] = {}
    for index, image_hash in enumerate(image_hashes):
        digest, _, perceptual_hash = image_hash.partition(":")
        index_by_digest.setdefault(digest, index)
        if perceptual_hash:
            index_by_perceptual_hash.setdefault(perceptual_hash, index)
    references = list(index_by_perceptual_hash)
    matches = find_similar_hashes([sample.perceptual_hash for sample in samples], references)
    copies = {}
    for sample, match in zip(samples, matches, strict=True):
        if (digest := sample.pixels_digest[:_DIGEST_PREFIX_LENGTH]) in index_by_digest:
            copies[sample] = index_by_digest[digest]
        elif match is not None and not sample.sample.allow_near_duplicates:
            copies[sample] = index_by_perceptual_hash[references[match]]
    return copies


def _has_near_duplicates(copies: Mapping[ValidatedSample, int], image_hashes: Sequence[str]) -> bool:
    return any(
        not image_hashes[index].startswith(copy.pixels_digest[:_DIGEST_PREFIX_LENGTH]) for copy, index in copies.items()
    )


def select_seen_samples(samples: Sequence[ValidatedSample], image_hashes: Sequence[str]) -> tuple[ValidatedSample, ...]:
    """Return the samples that are exact, re-encoded or resized copies of an image in `image_hashes`."""
    copies = _find_copies(samples, image_hashes)
    return tuple(sample for sample in samples if sample in copies)


def _index_by_scene(samples: Sequence[Sample]) -> dict[tuple[str, str], Sample]:
    return {(sample.group_namespace, sample.group): sample for sample in reversed(samples) if sample.group_namespace}


def _describe_shared_scenes(references: Sequence[Sample], samples: Sequence[ValidatedSample]) -> dict[Path, str]:
    scenes = _index_by_scene(references)
    return {
        sample.image: f"{sample.image} is in scene {sample.group!r} with {reference.image}"
        for sample in (validated.sample for validated in samples)
        if (reference := scenes.get((sample.group_namespace, sample.group)))
    }


def _report_leaks(descriptions: Mapping[Path, str], summary: str, *, warn_only: bool, is_inexact: bool) -> None:
    if not descriptions:
        return
    message = f"{len(descriptions)} image(s) {summary}: {format_names(list(descriptions.values()), separator='; ')}."
    if not warn_only:
        raise InputError(
            f"{message} Images used for training or model selection must not be scored, nor their copies or "
            f"scenes: remove them from one split.{_NEAR_DUPLICATE_ADVICE if is_inexact else ''}"
        )
    logger.warning(message)


def check_split_leaks(splits: Mapping[str, Sequence[ValidatedSample]], *, official: bool) -> None:
    """Check that no two splits share an image, a re-encoded or resized copy, or a declared scene.

    Args:
        splits: The samples of each split, by split name. They may come from different datasets, and may be empty.
        official: Whether all splits are from published datasets. Users cannot change those, so a leak is logged.

    Raises:
        InputError: If there is a leak and `official` is false.
    """
    for (first_name, first), (second_name, second) in combinations(splits.items(), 2):
        descriptions = _describe_shared_scenes([validated.sample for validated in first], second)
        image_hashes = compute_image_hashes(first)
        copies = _find_copies(second, image_hashes)
        for copy, index in copies.items():
            descriptions[copy.sample.image] = f"{copy.sample.image} is a copy of {first[index].sample.image}"
        first_label, second_label = ("training" if name == "train" else name for name in (first_name, second_name))
        summary = f"are in both the {first_label} and the {second_label} split"
        _report_leaks(descriptions, summary, warn_only=official, is_inexact=_has_near_duplicates(copies, image_hashes))


def check_checkpoint_leaks(
    checkpoint: Path, image_hashes: Sequence[str], dataset: Dataset, split: str, samples: Sequence[ValidatedSample]
) -> None:
    """Check that a checkpoint has seen none of the samples to score, and no image of their scenes.

    Args:
        checkpoint: The checkpoint's path, for the message.
        image_hashes: What `compute_image_hashes` returned for the images that it has seen, or format-1 prefixes.
        dataset: The dataset being scored. Its other splits are searched for seen images of the same scenes.
        split: The name of the split being scored.
        samples: The samples to score.

    Raises:
        InputError: If there is a leak, except in at most 5% of a published test split, which is logged.
    """
    scenes = _index_by_scene([validated.sample for validated in samples])
    same_scene_samples = [
        sample
        for name, split_samples in dataset.splits.items()
        for sample in split_samples
        if name != split and (sample.group_namespace, sample.group) in scenes
    ]
    seen_samples = select_seen_samples(validate_samples(same_scene_samples), image_hashes)
    descriptions = _describe_shared_scenes([validated.sample for validated in seen_samples], samples)
    copies = _find_copies(samples, image_hashes)
    descriptions |= {copy.sample.image: str(copy.sample.image) for copy in copies}
    is_official_test = bool(dataset.official_counts) and split == "test"
    warn_only = is_official_test and len(descriptions) <= _MAX_OFFICIAL_LEAK_FRACTION * len(dataset.splits[split])
    summary = f"to be scored were among the training images of {checkpoint}"
    _report_leaks(descriptions, summary, warn_only=warn_only, is_inexact=_has_near_duplicates(copies, image_hashes))
