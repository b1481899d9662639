"""The objects of a demo scene, and their ray intersections. Vectors have shape (3, N), with y up."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

COLOURS = [(0.6, 0.07, 0.05), (0.06, 0.2, 0.55), (0.8, 0.55, 0.06), (0.75, 0.75, 0.72), (0.08, 0.35, 0.25)]
DARK_COLOURS = [(0.035, 0.035, 0.04), (0.07, 0.04, 0.025), (0.025, 0.04, 0.08)]
WOOD, METAL, SKIN = (0.3, 0.16, 0.07), (0.1, 0.11, 0.12), (0.6, 0.36, 0.24)


def create_vector(*values: float) -> Array:
    """Return a float32 column of shape (len(values), 1)."""
    return np.array(values, np.float32)[:, None]


def compute_dot(first: Array, second: Array) -> Array:
    """Return the (N,) dot products of two sets of vectors."""
    return np.asarray(first[0] * second[0] + first[1] * second[1] + first[2] * second[2])


@dataclass(frozen=True)
class Solid:
    """A unit sphere, cube or cylinder along y, scaled by `half_extents`, rotated about y and moved to `centre`."""

    shape: Literal["sphere", "box", "cylinder"]
    centre: Array
    half_extents: Array
    rotation: Array
    colour: Array
    roughness: float
    kind: str  # of the object that it is part of

    def _transform_to_local(self, vectors: Array) -> Array:
        return np.asarray((self.rotation / self.half_extents) @ vectors)

    def intersect_rays(self, origins: Array, directions: Array) -> Array:
        """Return the (N,) ray parameters at which the rays enter the solid; infinity for a miss."""
        start, step = self._transform_to_local(origins - self.centre), self._transform_to_local(directions)
        curved_axes = {"sphere": [0, 1, 2], "cylinder": [0, 2], "box": []}[self.shape]
        t_entry: Any = np.float32(0)
        t_exit: Any = np.float32(np.inf)
        with np.errstate(divide="ignore", invalid="ignore"):
            if curved_axes:
                a, b, c = (
                    sum(u[i] * v[i] for i in curved_axes) for u, v in ((step, step), (start, step), (start, start))
                )
                root = np.sqrt(b * b - a * (c - 1))
                t_entry, t_exit = (-b - root) / a, (-b + root) / a
            for axis in sorted({0, 1, 2} - set(curved_axes)):
                low, high = (-1 - start[axis]) / step[axis], (1 - start[axis]) / step[axis]
                t_entry, t_exit = np.maximum(t_entry, np.minimum(low, high)), np.minimum(t_exit, np.maximum(low, high))
        return np.where((t_entry < t_exit) & (t_exit > 0), t_entry, np.float32(np.inf))

    def compute_normals(self, points: Array) -> Array:
        """Return the (3, N) outward unit normals at surface points."""
        local = self._transform_to_local(points - self.centre)
        if self.shape == "box":
            local *= np.abs(local) == np.abs(local).max(axis=0)
        elif self.shape == "cylinder":
            local *= (np.abs(local[1]) > 0.999) == create_vector(0, 1, 0)
        outward = self.rotation.T @ (local / self.half_extents)
        return np.asarray(outward / np.sqrt(compute_dot(outward, outward)))


def create_object(rng: np.random.Generator, x: float, z: float) -> list[Solid]:
    """Return the solids of a random tree, person, bench, car, sign, barrel, crate or ball at (x, z)."""
    angle, scale = rng.uniform(0, 2 * np.pi), rng.uniform(1.1, 1.4)
    rotation = np.array([[np.cos(angle), 0, np.sin(angle)], [0, 1, 0], [-np.sin(angle), 0, np.cos(angle)]], np.float32)
    primary_colour, secondary_colour = (rng.choice(DARK_COLOURS if rng.random() < 1 / 3 else COLOURS) for _ in range(2))
    kind = str(rng.choice([*["tree"] * 3, *["person", "car"] * 2, "bench", "sign", "barrel", "crate", "ball"]))
    solids = []

    def add_solid(
        shape: Literal["sphere", "box", "cylinder"], offset: Any, half_extents: Any, colour: Any, roughness: float = 0.1
    ) -> None:
        centre = create_vector(x, 0, z) + rotation.T @ create_vector(*offset) * scale
        solids.append(
            Solid(
                shape, centre, create_vector(*half_extents) * scale, rotation, create_vector(*colour), roughness, kind
            )
        )

    match kind:
        case "tree":
            add_solid("cylinder", (0, 0.9, 0), (0.1, 0.9, 0.1), WOOD, 0.5)
            leaf_colour = np.array([0.1, 0.22, 0.04]) * rng.uniform(0.7, 1.4, 3)
            for _ in range(8):
                add_solid(
                    "sphere", rng.normal((0, 2.2, 0), (0.4, 0.28, 0.4)), rng.uniform(0.35, 0.6, 3), leaf_colour, 1
                )
            add_solid("sphere", (0, 2, 0), (0.55, 0.5, 0.55), leaf_colour, 1)
        case "person":
            for side in (-1.0, 1.0):
                add_solid("cylinder", (0.1 * side, 0.45, 0.06 * side), (0.08, 0.45, 0.09), secondary_colour)
                add_solid("sphere", (0.27 * side, 1.12, 0), (0.07, 0.35, 0.07), primary_colour)
            add_solid("cylinder", (0, 1.16, 0), (0.22, 0.3, 0.14), primary_colour)
            add_solid("sphere", (0, 1.6, 0), (0.12, 0.15, 0.12), SKIN)
        case "bench":
            add_solid("box", (0, 0.45, 0), (0.85, 0.04, 0.25), WOOD, 0.4)
            add_solid("box", (0, 0.78, 0.24), (0.85, 0.14, 0.03), WOOD, 0.4)
            for side in (-0.7, 0.7):
                add_solid("box", (side, 0.21, 0), (0.04, 0.21, 0.22), METAL)
                add_solid("box", (side, 0.55, 0.28), (0.04, 0.25, 0.02), METAL)
        case "car":
            add_solid("box", (0, 0.48, 0), (1.3, 0.22, 0.58), primary_colour, 0)
            add_solid("box", (-0.15, 0.87, 0), (0.66, 0.17, 0.52), (0.08, 0.13, 0.18), 0)
            add_solid("box", (-0.15, 1.06, 0), (0.68, 0.03, 0.54), primary_colour, 0)
            for x_offset, side in ((-0.8, -0.55), (-0.8, 0.55), (0.8, -0.55), (0.8, 0.55)):
                add_solid("sphere", (x_offset, 0.26, side), (0.27, 0.27, 0.13), DARK_COLOURS[0])
        case "sign":
            add_solid("cylinder", (0, 1, 0), (0.04, 1, 0.04), METAL)
            add_solid("box", (0, 1.8, 0), (0.5, 0.33, 0.05), primary_colour)
        case "barrel":
            add_solid("cylinder", (0, 0.48, 0), (0.36, 0.48, 0.36), primary_colour, 0.3)
            for height in (0.25, 0.7):
                add_solid("cylinder", (0, height, 0), (0.375, 0.03, 0.375), METAL)
        case "crate":
            add_solid("box", (0, 0.4, 0), (0.55, 0.4, 0.45), (0.45, 0.28, 0.12), 0.4)
            add_solid("box", (0.1, 1.03, 0), (0.3, 0.23, 0.3), primary_colour, 0.3)
        case _:
            add_solid("sphere", (0, 0.4, 0), (0.4, 0.4, 0.4), primary_colour)
    return solids
