"""A small ray tracer: objects on a ground plane, lit by the sun and the sky. Shadow is where the sun does not reach."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from tta_bench.datasets.demo_grounds import compute_ground_colours, sample_noise
from tta_bench.datasets.demo_solids import Array, Solid, compute_dot, create_object, create_vector

SIZE = 160
CLASSES = ("ground", "sky", "tree", "person", "car", "object")  # the last is every other kind of object
_RENDER_SIZE = 200  # larger than SIZE, so that scaling down smooths the edges
_MAX_DEPTH = 45.0  # metres to the tree line
_UP = create_vector(0, 1, 0)


@dataclass(frozen=True)
class Lighting:
    """The range of the sun's elevation, and the RGB radiance of the sun, the sky and the horizon."""

    elevation: tuple[float, float]  # in degrees
    sun: tuple[float, float, float]
    sky: tuple[float, float, float]
    horizon: tuple[float, float, float]


@dataclass(frozen=True)
class Scene:
    """A (SIZE, SIZE, 3) RGB image, its (SIZE, SIZE) shadow mask of 0 and 255, and its map of indices into CLASSES."""

    image: NDArray[np.uint8]
    shadow_mask: NDArray[np.uint8]
    class_map: NDArray[np.uint8]


MIDDAY = Lighting((35, 58), sun=(1.25, 1.18, 1.02), sky=(0.2, 0.24, 0.33), horizon=(0.68, 0.78, 0.9))
EVENING = Lighting((22, 36), sun=(1.55, 1.08, 0.6), sky=(0.22, 0.21, 0.28), horizon=(0.92, 0.62, 0.4))


def _sample_camera(rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the camera position, and a unit ray through each pixel."""
    height = rng.uniform(3, 5)
    pitch = np.arctan2(height - 0.5, 7) + rng.uniform(-0.06, 0.03)
    coordinates = np.linspace(-0.5, 0.5, _RENDER_SIZE)
    up, right = np.repeat(-coordinates, _RENDER_SIZE), np.tile(coordinates, _RENDER_SIZE)
    rays = np.stack([right, up * np.cos(pitch) - np.sin(pitch), up * np.sin(pitch) + np.cos(pitch)]).astype(np.float32)
    return create_vector(0, height, 0), rays / np.sqrt(compute_dot(rays, rays))


def _sample_objects(rng: np.random.Generator) -> list[list[Solid]]:
    # One object per position, so that they seldom intersect. The first is in the centre, where its shadow is in view.
    positions = [(-2.5, 5.5), (2.5, 5.5), (-2.6, 9), (2.6, 9), (0, 11), (-4.5, 13), (4.5, 13)]
    selected_positions = np.vstack([(0, 6.5), rng.permutation(positions)[: rng.integers(3, 6)]])
    return [
        create_object(rng, *position)
        for position in selected_positions + rng.uniform(-0.6, 0.6, selected_positions.shape)
    ]


def _select_candidate_rays(solids: list[Solid], origins: Array, directions: Array) -> Array:
    """Return the indices of the rays that meet the bounding sphere of `solids`."""
    centre = np.mean([solid.centre for solid in solids], axis=0)
    radius = max(np.linalg.norm(solid.centre - centre) + np.linalg.norm(solid.half_extents) for solid in solids)
    offsets = centre - origins
    return np.flatnonzero(compute_dot(offsets, offsets) - compute_dot(offsets, directions) ** 2 < radius**2)


def _render_background(rng: np.random.Generator, rays: Array, lighting: Lighting) -> tuple[Array, Array]:
    """Return the colours and the class indices of sky and clouds over a line of distant trees."""
    bearing, elevation, horizon = rays[0] + rng.uniform(0, 50), rays[1], create_vector(*lighting.horizon)
    sky = horizon + (create_vector(0.2, 0.36, 0.72) - horizon) * (4 * elevation).clip(0, 1)
    sky += 0.25 * sample_noise(5 * bearing, 30 * elevation).clip(0, 1)
    treeline = (
        0.012 * sample_noise(9 * bearing, 0 * elevation) + 0.005 * sample_noise(50 * bearing, 0 * elevation) - 0.01
    )
    trees = create_vector(0.07, 0.12, 0.05) * (1 + 0.4 * sample_noise(60 * bearing, 80 * elevation)) + 0.14 * horizon
    is_tree = elevation < treeline
    return np.where(is_tree, trees, sky), np.where(is_tree, CLASSES.index("tree"), CLASSES.index("sky"))


def _blur_values(values: Array, deviation: float) -> Array:
    rendering = Image.fromarray((255 * values).astype(np.uint8).reshape(_RENDER_SIZE, _RENDER_SIZE))
    return np.asarray(rendering.filter(ImageFilter.GaussianBlur(deviation)), np.float32).ravel() / 255


def render_scene(rng: np.random.Generator, lighting: Lighting) -> Scene:
    """Render a random scene."""
    (camera, rays), objects = _sample_camera(rng), _sample_objects(rng)
    elevation = np.radians(rng.uniform(*lighting.elevation))
    azimuth = np.radians(rng.choice([-1, 1]) * rng.uniform(40, 125))  # from the side, so that shadows show
    sun = create_vector(np.sin(azimuth) * np.cos(elevation), np.sin(elevation), np.cos(azimuth) * np.cos(elevation))

    depth = np.minimum(camera[1] / np.maximum(-rays[1], 1e-6), _MAX_DEPTH)
    colours = compute_ground_colours(rng, depth * rays[0], depth * rays[2])
    normals, labels = np.repeat(_UP, depth.size, axis=1), np.zeros(depth.size, np.uint8)
    for solids in objects:
        candidates = _select_candidate_rays(solids, camera, rays)
        candidate_rays = rays.take(candidates, axis=1)
        for solid in solids:
            distance = solid.intersect_rays(camera, candidate_rays)
            is_closest = distance < depth[candidates]
            visible = candidates[is_closest]
            depth[visible] = distance[is_closest]
            labels[visible] = CLASSES.index(solid.kind if solid.kind in CLASSES else "object")
            x, y, z = hits = camera + depth[visible] * rays[:, visible]
            normals[:, visible] = solid.compute_normals(hits)
            colours[:, visible] = solid.colour * (
                1 + 0.6 * solid.roughness * sample_noise(11 * (x + z), 11 * y + 5 * z)
            )

    points, incidence_cosine = camera + depth * rays + 0.004 * normals, compute_dot(normals, sun)
    shadow = incidence_cosine <= 0
    for solids in objects:
        candidates = _select_candidate_rays(solids, points, sun)
        candidate_points = points.take(candidates, axis=1)
        for solid in solids:
            shadow[candidates] |= np.isfinite(solid.intersect_rays(candidate_points, sun))
    shadow &= depth < _MAX_DEPTH

    # The root flattens the falloff, so that a surface in grazing sun does not resemble shadow.
    sunlight = np.sqrt(incidence_cosine.clip(0)) * (1 - _blur_values(shadow, rng.uniform(0.6, 1.4)))
    skylight = (0.85 + 0.15 * normals[1]) * rng.uniform(0.8, 1.4)
    radiance = colours * (create_vector(*lighting.sun) * sunlight + create_vector(*lighting.sky) * skylight)
    radiance += (create_vector(*lighting.horizon) - radiance) * 0.14 * (depth / _MAX_DEPTH) ** 2
    background, background_labels = _render_background(rng, rays, lighting)
    radiance = np.where(depth < _MAX_DEPTH, radiance, background) * rng.uniform(0.85, 1.15)
    labels = np.where(depth < _MAX_DEPTH, labels, background_labels).astype(np.uint8)
    levels = 255 * radiance.clip(0, 1) ** (1 / 2.2) + 2 * rng.standard_normal(depth.size, np.float32)

    rendering = Image.fromarray(levels.clip(0, 255).astype(np.uint8).T.reshape(_RENDER_SIZE, _RENDER_SIZE, 3))
    coverage = Image.fromarray(shadow.reshape(_RENDER_SIZE, _RENDER_SIZE)).convert("L")
    image, mask = (np.array(layer.resize((SIZE, SIZE), Image.Resampling.BICUBIC)) for layer in (rendering, coverage))
    class_map = Image.fromarray(labels.reshape(_RENDER_SIZE, _RENDER_SIZE)).resize(
        (SIZE, SIZE), Image.Resampling.NEAREST
    )
    return Scene(image, np.where(mask > 127, 255, 0).astype(np.uint8), np.array(class_map))
