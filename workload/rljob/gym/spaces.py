"""Flattens Gymnasium spaces and their values, and converts spaces to and from JSON.

A space is treated as a tree. Dict and Tuple are its branches, and each leaf is a space whose values are arrays.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rljob.usercode.user_object import Misuse
from rljob_api.base import Json

Array = NDArray[Any]
Space = spaces.Space[Any]
Leaf = spaces.Box | spaces.Discrete[Any] | spaces.MultiDiscrete | spaces.MultiBinary
LEAF_TYPES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# A bound of at least this magnitude counts as none, since environments often use the largest float for infinity.
NO_BOUND = 1e30
OLD_GYM_MESSAGE = (
    "is written for the old gym. Import gymnasium in place of gym; declare reset(self, *, seed=None, options=None), "
    "and return (observation, info) from it; and return (observation, reward, terminated, truncated, info) from step"
)


def leaves(space: Any) -> list[Leaf]:
    """Returns the leaves of a space, depth first. Raises `Misuse` if the space is not supported."""
    if isinstance(space, LEAF_TYPES):
        return [space]
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        return [leaf for _, inner in _branches(space) for leaf in leaves(inner)]
    if type(space).__module__.startswith("gym."):
        raise Misuse(OLD_GYM_MESSAGE)
    raise Misuse(
        f"has the space {space!r:.80}. Use Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of them"
    )


def flatten(space: Any, value: Any) -> list[Any]:
    """Returns the parts of a nested value, one for each leaf of the space."""
    if isinstance(space, LEAF_TYPES):
        return [value]
    return [leaf for key, inner in _branches(space) for leaf in flatten(inner, value[key])]


def unflatten(space: Any, values: Iterator[Any]) -> Any:
    """Nests one value for each leaf as the space is nested. This is the inverse of `flatten`."""
    if isinstance(space, LEAF_TYPES):
        return next(values)
    children = {key: unflatten(inner, values) for key, inner in _branches(space)}
    return children if isinstance(space, spaces.Dict) else tuple(children.values())


def observation_arrays(space: Space, space_leaves: Sequence[Leaf], observation: Any) -> list[Array]:
    """Validates an observation, and returns an array for each leaf. `space_leaves` is `leaves(space)`, precomputed.

    The arrays are copies, since an environment may overwrite what it has returned.
    """
    try:
        values = flatten(space, observation)
        arrays = [np.array(value, leaf.dtype) for leaf, value in zip(space_leaves, values, strict=True)]
    except (KeyError, IndexError, TypeError, ValueError, OverflowError):
        raise Misuse(f"returned the observation {observation!r:.80}, which does not fit {space!r:.120}") from None
    for leaf, array in zip(space_leaves, arrays, strict=True):
        if array.shape != leaf.shape:
            raise Misuse(f"returned an observation of shape {array.shape}, but its space says {leaf.shape}")
        if array.dtype.kind == "f":
            if not np.isfinite(array).all():
                raise Misuse("returned an observation that is NaN or infinite")
        elif not isinstance(leaf, spaces.Box) and not leaf.contains(array):
            raise Misuse(f"returned the observation {array!r:.80}, which is not in {leaf}")
    return arrays


def size_in_bytes(space: Space) -> int:
    """Returns the size of one value of the space."""
    return sum(int(np.prod(leaf.shape or ())) * np.dtype(leaf.dtype).itemsize for leaf in leaves(space))


def is_image(leaf: Leaf) -> bool:
    """Guesses from its shape and dtype whether a leaf is an image, or a stack of images."""
    if not isinstance(leaf, spaces.Box):
        return False
    sizes = sorted(leaf.shape or ())
    if len(sizes) == 3:
        return sizes[1] >= 5
    is_grayscale = len(sizes) == 2 and sizes[0] >= 16
    is_frame_stack = len(sizes) == 4 and sizes[2] >= 5
    return leaf.dtype == np.uint8 and (is_grayscale or is_frame_stack)


def max_magnitude(leaf: spaces.Box) -> float | None:
    """Returns the largest absolute value that a Box allows, or None if it is unbounded."""
    magnitude = max(abs(float(leaf.low.min())), abs(float(leaf.high.max())))
    return magnitude if magnitude < NO_BOUND else None


def to_json(space: Any) -> Json:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
        return {"type": kind, "spaces": [[key, to_json(inner)] for key, inner in _branches(space)]}
    common = {"shape": list(space.shape), "dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **common, "low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", **common}
    is_single = isinstance(space, spaces.Discrete)
    kind = "Discrete" if is_single else "MultiDiscrete"
    counts = space.n if is_single else space.nvec
    return {"type": kind, **common, "n": np.asarray(counts).tolist(), "start": np.asarray(space.start).tolist()}


def from_json(data: Json) -> Space:
    match data["type"]:
        case "Dict":
            return spaces.Dict([(key, from_json(inner)) for key, inner in data["spaces"]])
        case "Tuple":
            return spaces.Tuple([from_json(inner) for _, inner in data["spaces"]])
        case "Box":
            low, high = (
                np.broadcast_to(np.array(data[name]).astype(data["dtype"]), data["shape"]) for name in ("low", "high")
            )
            return spaces.Box(low, high, dtype=data["dtype"])
        case "MultiBinary":
            return spaces.MultiBinary(data["shape"])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"])
    return spaces.MultiDiscrete(data["n"], data["dtype"], start=data["start"])


def _branches(space: Any) -> Any:
    """Returns the key or index, and the subspace, of each child of a Dict or Tuple."""
    return space.spaces.items() if isinstance(space.spaces, Mapping) else enumerate(space.spaces)


def _bound_to_json(values: Array) -> Any:
    """Returns a Box's bound, as one number if all are equal. Floats become strings, since JSON has no infinity."""
    values = values.astype(np.uint8) if values.dtype == bool else values
    compact = values.flat[0] if (values == values.flat[0]).all() else values
    return np.asarray(compact).astype(str if values.dtype.kind == "f" else values.dtype).tolist()
