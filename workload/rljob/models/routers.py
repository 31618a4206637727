"""Reads and overrides the experts that the routers of a mixture of experts choose, without knowing the model's family.

A router chooses with its last call of `topk`. Only that call's result is replaced, so the model's own code still turns
the chosen experts' scores into gate weights, and the router still gets its gradient.

Tensor suffixes: T token, E expert, K chosen expert.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# The names that a router has, next to a module that is called `experts`.
ROUTER_NAMES = ("router", "gate")
LAYER_NUMBER = re.compile(r"\blayers\.(\d+)\b")
# Takes a layer's number and its router's own choice, and returns the experts to use instead. Both have the axes T, K.
Override = Callable[[int, Tensor], Tensor]


@dataclass(frozen=True)
class Choice:
    """What one router has chosen in one pass."""

    experts_TK: Tensor
    expert_count: int
    """The number of experts that it chose from."""


class Routers:
    """Wraps the routers of a model. They run as before, unless `override` is set or `recording` is active."""

    def __init__(self, model: nn.Module) -> None:
        self.override: Override | None = None
        """Replaces the routers' choices. A pass must have been recorded first, to find the call that chooses."""
        self.layers: list[int] = []
        """The numbers of the layers that have experts."""
        self._record: dict[int, Choice] | None = None
        self._topk_calls: dict[int, int] = {}
        for name, block in model.named_modules():
            children = dict(block.named_children())
            number = LAYER_NUMBER.search(name)
            if "experts" not in children or not number:
                continue
            layer = int(number[1])
            self.layers.append(layer)
            if router := next((children[name] for name in ROUTER_NAMES if name in children), None):
                router.forward = functools.partial(self._route, layer, router.forward)

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[int, Choice]]:
        """Yields a dictionary that receives each layer's latest choice. A router that calls no `topk` has no entry."""
        self._record = {}
        try:
            yield self._record
        finally:
            self._record = None

    def _route(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.override is None and self._record is None:
            return forward(*args, **kwargs)
        override = functools.partial(self.override, layer) if self.override else None
        with _TopKMode(override, self._topk_calls.get(layer)) as mode:
            output = forward(*args, **kwargs)
        if self._record is not None and mode.choice:
            self._record[layer] = mode.choice
            self._topk_calls[layer] = mode.calls
        return output


class _TopKMode(TorchFunctionMode):
    """Watches the calls of `topk` in one call of a router, and overrides the one with the number `choosing_call`."""

    def __init__(self, override: Callable[[Tensor], Tensor] | None, choosing_call: int | None) -> None:
        super().__init__()
        self.calls = 0
        self.choice: Choice | None = None
        self._override = override
        self._choosing_call = choosing_call
        self._before_masking: dict[Tensor, Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.masked_fill, Tensor.masked_fill):
            self._before_masking[result] = args[0]
        if function not in (torch.topk, Tensor.topk):
            return result
        self.calls += 1
        # A router may mask the groups of experts that it has ruled out, which the engine need not have ruled out.
        scores = self._before_masking.get(args[0], args[0])
        experts_TK = result.indices.flatten(end_dim=-2)
        if self._override and self.calls == self._choosing_call:
            experts_TK = self._override(experts_TK)
            indices = experts_TK.view_as(result.indices)
            result = torch.return_types.topk((scores.gather(-1, indices), indices))
        self.choice = Choice(experts_TK, scores.shape[-1])
        return result
