"""Spaces as trees whose leaves are arrays, and as JSON."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rljob.usercode.process import Misuse
from rljob_api.base import Json

Array = NDArray[Any]
Space = spaces.Space[Any]
Leaf = spaces.Box | spaces.Discrete[Any] | spaces.MultiDiscrete | spaces.MultiBinary
LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# Environments write a float's own limits for none.
NO_BOUND = 1e30
OLD_GYM = (
    "is written for the old gym. Import gymnasium in place of gym; declare reset(self, *, seed=None, options=None), "
    "and return (observation, info) from it; and return (observation, reward, terminated, truncated, info) from step"
)


def leaves(space: Any) -> list[Leaf]:
    if isinstance(space, LEAVES):
        return [space]
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        return [leaf for _, inner in _branches(space) for leaf in leaves(inner)]
    if type(space).__module__.startswith("gym."):
        raise Misuse(OLD_GYM)
    raise Misuse(
        f"has the space {space!r:.80}. Use Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of them"
    )


def flatten(space: Any, value: Any) -> list[Any]:
    if isinstance(space, LEAVES):
        return [value]
    return [leaf for key, inner in _branches(space) for leaf in flatten(inner, value[key])]


def unflatten(space: Any, values: Iterator[Any]) -> Any:
    if isinstance(space, LEAVES):
        return next(values)
    found = {key: unflatten(inner, values) for key, inner in _branches(space)}
    return found if isinstance(space, spaces.Dict) else tuple(found.values())


def arrays_of(space: Space, own: Sequence[Leaf], observation: Any) -> list[Array]:
    """Copies, since an environment may write over what it has returned."""
    try:
        found = [np.array(value, leaf.dtype) for leaf, value in zip(own, flatten(space, observation), strict=True)]
    except (KeyError, IndexError, TypeError, ValueError, OverflowError):
        raise Misuse(f"returned the observation {observation!r:.80}, which does not fit {space!r:.120}") from None
    for leaf, array in zip(own, found, strict=True):
        if array.shape != leaf.shape:
            raise Misuse(f"returned an observation of shape {array.shape}, but its space says {leaf.shape}")
        if array.dtype.kind == "f":
            if not np.isfinite(array).all():
                raise Misuse("returned an observation that is NaN or infinite")
        elif not isinstance(leaf, spaces.Box) and not leaf.contains(array):
            raise Misuse(f"returned the observation {array!r:.80}, which is not in {leaf}")
    return found


def size_in_bytes(space: Space) -> int:
    return sum(int(np.prod(leaf.shape or ())) * np.dtype(leaf.dtype).itemsize for leaf in leaves(space))


def is_image(leaf: Leaf) -> bool:
    shape = sorted(leaf.shape or ())
    if not isinstance(leaf, spaces.Box):
        return False
    in_bytes = leaf.dtype == np.uint8 and ((len(shape) == 2 and shape[0] >= 16) or (len(shape) == 4 and shape[2] >= 5))
    return in_bytes or (len(shape) == 3 and shape[1] >= 5)


def magnitude(leaf: spaces.Box) -> float | None:
    """Of its largest value, if it has bounds."""
    found = max(abs(float(leaf.low.min())), abs(float(leaf.high.max())))
    return found if found < NO_BOUND else None


def to_json(space: Any) -> Json:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
        return {"type": kind, "spaces": [[key, to_json(inner)] for key, inner in _branches(space)]}
    common = {"shape": list(space.shape), "dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **common, "low": _bound(space.low), "high": _bound(space.high)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", **common}
    kind, counts = ("Discrete", space.n) if isinstance(space, spaces.Discrete) else ("MultiDiscrete", space.nvec)
    return {"type": kind, **common, "n": np.asarray(counts).tolist(), "start": np.asarray(space.start).tolist()}


def from_json(given: Json) -> Space:
    match given["type"]:
        case "Dict":
            return spaces.Dict([(key, from_json(inner)) for key, inner in given["spaces"]])
        case "Tuple":
            return spaces.Tuple([from_json(inner) for _, inner in given["spaces"]])
        case "Box":
            low, high = (
                np.broadcast_to(np.array(given[name]).astype(given["dtype"]), given["shape"])
                for name in ("low", "high")
            )
            return spaces.Box(low, high, dtype=given["dtype"])
        case "MultiBinary":
            return spaces.MultiBinary(given["shape"])
        case "Discrete":
            return spaces.Discrete(given["n"], start=given["start"])
    return spaces.MultiDiscrete(given["n"], given["dtype"], start=given["start"])


def _branches(space: Any) -> Any:
    return space.spaces.items() if isinstance(space.spaces, Mapping) else enumerate(space.spaces)


def _bound(values: Array) -> Any:
    """One number if all are alike. As text, since JSON has no infinity."""
    values = values.astype(np.uint8) if values.dtype == bool else values
    shown = values.flat[0] if (values == values.flat[0]).all() else values
    return np.asarray(shown).astype(str if values.dtype.kind == "f" else values.dtype).tolist()
