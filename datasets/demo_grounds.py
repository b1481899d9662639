"""The textured grounds of the demo scenes, with dark patches that are not shadows."""

from functools import cache

import numpy as np
from PIL import Image

from tta_bench.datasets.demo_solids import Array, create_vector

_TILE_SIZE = 1024


@cache
def _create_noise_tile() -> Array:
    coarse = np.tile(
        np.random.default_rng(0).uniform(-1, 1, (_TILE_SIZE // 8, _TILE_SIZE // 8)).astype(np.float32), (2, 2)
    )
    upscaled = np.asarray(Image.fromarray(coarse).resize((2 * _TILE_SIZE, 2 * _TILE_SIZE), Image.Resampling.BICUBIC))
    middle = slice(_TILE_SIZE // 2, 3 * _TILE_SIZE // 2)  # away from the borders, so that the tile has no seam
    return upscaled[middle, middle].flatten()


def sample_noise(u: Array, v: Array) -> Array:
    """Return smooth values in about -1..1, with features one unit wide."""
    column, row = ((8 * coordinate).astype(np.int32) & (_TILE_SIZE - 1) for coordinate in (u, v))
    return np.asarray(_create_noise_tile().take(row * _TILE_SIZE + column))


def _shade_slabs(u: Array, v: Array, length: float, width: float, stagger: float, detail: Array) -> Array:
    """Return the shading of slabs that each have their own tone, with dark joints between them."""
    row = np.floor(v / width)
    slab_position = u / length + stagger * row
    joint_distance = np.minimum((slab_position - np.floor(slab_position)) * length, v - row * width)
    return np.asarray(
        1 + 0.22 * sample_noise(3 * np.floor(slab_position), 3 * row) - 0.5 * detail * (joint_distance < 0.045)
    )


def _shade_surface(rng: np.random.Generator, material: str, u: Array, v: Array, detail: Array) -> Array:
    grain, blotches = (
        sample_noise(14 * u, 14 * v) * detail,
        sample_noise(0.7 * u, 0.7 * v) + 0.5 * sample_noise(2.7 * v, 2.7 * u),
    )
    match material:
        case "grass":
            colour = (create_vector(0.15, 0.26, 0.05) + create_vector(0.05, 0.03, 0.005) * blotches) * (
                1 + 0.45 * grain
            )
        case "sand":
            colour = create_vector(0.56, 0.43, 0.26) * (1 + 0.14 * grain + 0.1 * blotches)
        case "asphalt":
            colour = create_vector(0.15, 0.15, 0.16) * (1 + 0.25 * grain + 0.12 * blotches)
        case "brick":
            colour = create_vector(0.42, 0.2, 0.13) * (
                _shade_slabs(u, v, 0.6, 0.3, 0.5, detail) + 0.12 * grain + 0.08 * blotches
            )
        case "planks":
            colour = create_vector(0.4, 0.27, 0.15) * (
                _shade_slabs(u, v, 3, 0.3, 0.37, detail) + 0.2 * sample_noise(u, 20 * v) * detail
            )
        case _:
            colour = create_vector(0.43, 0.41, 0.38) * (
                _shade_slabs(u, v, 0.9, 0.9, 0, detail) + 0.1 * grain + 0.08 * blotches
            )
    return np.asarray(colour * create_vector(*rng.uniform(0.93, 1.07, 3) * rng.uniform(0.8, 1.2)))


def compute_ground_colours(rng: np.random.Generator, x: Array, z: Array) -> Array:
    """Return the (3, N) reflectance at each point: a path or road across open ground, with wet stains and covers."""
    angle, origin = rng.uniform(0, np.pi), rng.uniform(0, 50)
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    lateral = (z - 7) * cos - x * sin + rng.uniform(-1.5, 1.5)
    u, v = x * cos + z * sin + origin, lateral + origin
    detail = 1 / (1 + (z / 12) ** 2)  # fine texture fades with distance, where it would alias
    surrounding_material = str(rng.choice(["grass", "grass", "grass", "sand", "paving"]))
    path, half_width = str(rng.choice(["asphalt", "brick", "planks", "paving", "sand"])), rng.uniform(1.2, 2.8)
    on_path = np.abs(lateral) < half_width
    colours = np.where(
        on_path, _shade_surface(rng, path, u, v, detail), _shade_surface(rng, surrounding_material, u, v, detail)
    )
    lines = np.abs(np.abs(lateral) - half_width) < 0.08
    if path == "asphalt":
        lines |= (np.abs(lateral) < 0.06) & (np.sin(3 * u) > 0)
    colours = np.where(lines, create_vector(0.55, 0.54, 0.5), colours)
    edge_noise = 0.35 * sample_noise(2 * u, 2 * v)
    for _ in range(rng.integers(0, 3)):
        radius, is_cover = rng.uniform(0.35, 0.8), rng.random() < 0.4
        relative_distance = np.hypot(x - rng.uniform(-2.5, 2.5), z - rng.uniform(4, 9)) / radius
        if is_cover:
            colours = np.where(
                relative_distance < 0.8, create_vector(0.06, 0.055, 0.05) * (1 + 0.3 * np.sin(30 * u)), colours
            )
        else:
            colours = colours * (1 - rng.uniform(0.5, 0.7) * (8 * (1 - relative_distance + edge_noise)).clip(0, 1))
    return colours
