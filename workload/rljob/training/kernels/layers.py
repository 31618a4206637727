"""Liger's Triton kernels for a model's RMS norms, rotary embeddings and SwiGLU feed-forward networks.

Modules are found by their structure, and not by the model's family. Whether a kernel computes the same as a module is
then decided by running the module's own code beside it.

Tensor suffixes: T token, H hidden size, D head size.
"""

import copy
import functools
import inspect
import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rljob.models import structure
from rljob.training.kernels.base import Kernel, relative_error

CHECK_TOKENS = 37
# Liger has another kernel for many narrow rows, such as a pass's attention heads, and this many elements reach it.
NORM_CHECK_ELEMENTS = 2**23
ROTARY_FUNCTION = "apply_rotary_pos_emb"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def find(model: Any) -> Iterator[Kernel]:
    """Yields a kernel for each set of like modules that one may replace. The model must not be sharded yet."""
    towers = structure.tower_prefixes(model)
    modules = [module for name, module in model.named_modules() if not f"{name}.".startswith(towers)]
    kinds: tuple[type[RmsNorm | Rotary | SwiGlu], ...] = (RmsNorm, Rotary, SwiGlu)
    for kind in kinds:
        groups: dict[tuple[type, Hashable], list[Any]] = defaultdict(list)
        for module in modules:
            if settings := kind.settings_of(module):
                groups[type(module), settings].append(module)
        yield from (kind(group) for group in groups.values())


class ForwardReplacement:
    """Base class of kernels that replace the `forward` method of modules with the same class and settings."""

    def __init__(self, modules: list[Any]) -> None:
        self._modules = modules
        self._class = type(modules[0])

    def enable(self, enabled: bool) -> None:
        for module in self._modules:
            if enabled:
                module.forward = functools.partial(self._forward, module)
            else:
                vars(module).pop("forward", None)

    def _forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _stand_in(self, **attributes: Any) -> Any:
        """Returns a copy of the first module with other weights or children. Its own may be sharded by now."""
        module = copy.copy(self._modules[0])
        vars(module).update(attributes)
        return module


class RmsNorm(ForwardReplacement):
    """The kernel for RMS norms."""

    # What families add to the weight, and where they round, in Liger's terms.
    VARIANTS = ((0.0, "llama"), (0.0, "gemma"), (1.0, "gemma"))

    def __init__(self, modules: list[Any]) -> None:
        super().__init__(modules)
        self.name = self._class.__name__
        self._width = len(modules[0].weight)
        self._variant = self.VARIANTS[0]

    @staticmethod
    def settings_of(module: Any) -> Hashable | None:
        weight = getattr(module, "weight", None)
        is_norm = type(module).__name__.endswith("RMSNorm") and isinstance(weight, Tensor) and weight.dim() == 1
        return (len(module.weight), _epsilon(module)) if is_norm and _takes_one_input(module) else None

    def error(self, device: torch.device, dtype: torch.dtype) -> float:
        """Returns the error of the variant that is closest to the module, and selects that variant."""
        tokens = NORM_CHECK_ELEMENTS // self._width
        # A nonzero mean tells a layer norm apart, and the smallest rows show the epsilon.
        hidden_TH = (torch.randn(tokens, self._width) + 1) * torch.logspace(-3, 1, tokens)[:, None]
        inputs = [tensor.to(device, dtype) for tensor in (hidden_TH[None], torch.randn(self._width))]

        def run(forward: Callable[..., Tensor], hidden: Tensor, weight: Tensor) -> Tensor:
            return forward(self._stand_in(weight=weight), hidden)

        fused, plain = (functools.partial(run, forward) for forward in (self._forward, self._class.forward))
        errors = {}
        for variant in self.VARIANTS:
            self._variant = variant
            errors[variant] = relative_error(fused, plain, inputs)
        self._variant = min(errors, key=errors.__getitem__)
        return errors[self._variant]

    def _forward(self, module: Any, hidden: Tensor) -> Any:
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction

        offset, casting_mode = self._variant
        overwrites_gradient = False  # A residual connection may need it too.
        return LigerRMSNormFunction.apply(
            hidden, module.weight, _epsilon(module), offset, casting_mode, overwrites_gradient
        )


class Rotary(ForwardReplacement):
    """The kernel for rotary embeddings, which an attention layer applies through a function of its Python module.

    The layer's code runs with its own copy of that module's globals, so other models in this process are unaffected.
    """

    def __init__(self, modules: list[Any]) -> None:
        super().__init__(modules)
        self.name = f"the rotary embedding of {self._class.__name__}"
        forward = self._class.forward
        self._plain = forward.__globals__[ROTARY_FUNCTION]
        variables = forward.__globals__ | {ROTARY_FUNCTION: self._rotate}
        self._layer_code = types.FunctionType(
            forward.__code__, variables, argdefs=forward.__defaults__, closure=forward.__closure__
        )
        self._layer_code.__kwdefaults__ = forward.__kwdefaults__

    @staticmethod
    def settings_of(module: Any) -> Hashable | None:
        code = getattr(type(module).forward, "__code__", None)
        return getattr(module, "head_dim", None) if code and ROTARY_FUNCTION in code.co_names else None

    def error(self, device: torch.device, dtype: torch.dtype) -> float:
        head_size = self._modules[0].head_dim
        angles_TD = (6 * torch.rand(1, CHECK_TOKENS, head_size // 2)).repeat(1, 1, 2)
        cos, sin = angles_TD.cos().to(device, dtype), angles_TD.sin().to(device, dtype)
        inputs = [torch.randn(1, CHECK_TOKENS, heads, head_size).to(device, dtype) for heads in (6, 2)]

        def run(rotate: Callable[..., Any], query: Tensor, key: Tensor) -> Tensor:
            return torch.cat(rotate(query.transpose(1, 2), key.transpose(1, 2), cos, sin), dim=1)

        return relative_error(functools.partial(run, self._rotate), functools.partial(run, self._plain), inputs)

    def _forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        return self._layer_code(module, *args, **kwargs)

    def _rotate(self, *args: Any, **kwargs: Any) -> Any:
        """Applies the kernel to a call like the one that `error` checks, and the model's function to any other."""
        from liger_kernel.ops.rope import LigerRopeFunction

        if len(args) == 4 and not kwargs:
            query, _, cos, _ = args
            if query.dim() == 4 and cos.shape == (1, *query.shape[2:]) and cos.dtype == query.dtype:
                return LigerRopeFunction.apply(*args)
        return self._plain(*args, **kwargs)


class SwiGlu(ForwardReplacement):
    """The kernel for the gate of a SwiGLU feed-forward network. The projections stay, with any adapters."""

    def __init__(self, modules: list[Any]) -> None:
        super().__init__(modules)
        self.name = self._class.__name__

    @staticmethod
    def settings_of(module: Any) -> Hashable | None:
        children = dict(module.named_children())
        if children.keys() != {*PROJECTIONS, "act_fn"} or "SiLU" not in type(children["act_fn"]).__name__:
            return None
        # Numbers such as a limit or a multiplier may differ between the layers.
        numbers = [value for value in vars(module).values() if isinstance(value, float)]
        return (module.up_proj.out_features, *numbers) if _takes_one_input(module) else None

    def error(self, device: torch.device, dtype: torch.dtype) -> float:
        width, inner_width = 32, self._modules[0].up_proj.out_features
        # These weights make activations large enough to reach any limit that the model clamps them to.
        shapes = [(1, CHECK_TOKENS, width), (inner_width, width), (inner_width, width), (width, inner_width)]
        inputs = [2 * torch.randn(shape).to(device, dtype) for shape in shapes]

        def run(forward: Callable[..., Tensor], hidden: Tensor, *weights: Tensor) -> Tensor:
            layers = [functools.partial(functional.linear, weight=weight) for weight in weights]
            # Calling the module's own activation would run ZeRO-3's hooks.
            activation = self._modules[0].act_fn.forward
            return forward(self._stand_in(act_fn=activation, **dict(zip(PROJECTIONS, layers, strict=True))), hidden)

        fused, plain = (functools.partial(run, forward) for forward in (self._forward, self._class.forward))
        return relative_error(fused, plain, inputs)

    def _forward(self, module: Any, hidden: Tensor) -> Any:
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction

        return module.down_proj(LigerSiLUMulFunction.apply(module.gate_proj(hidden), module.up_proj(hidden)))


def _epsilon(norm: Any) -> float | None:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1
