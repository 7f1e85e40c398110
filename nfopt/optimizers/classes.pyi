# Generated from the rules by `uv run tests/test_stub.py`. Do not edit.
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from jax.typing import ArrayLike

from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.wrapped import Wrapped

_Number: TypeAlias = ArrayLike | Callable[[Any], ArrayLike]

class _Builtin(Optimizer):
    defaults: ClassVar[dict[str, Any]]
    def create_buffers(self: Any, name: str, param: Any) -> dict[str, Any]: ...
    def update_param(
        self: Any, param: Any, grad: Any, state: dict[str, Any], opt_params: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]: ...

class SGD(_Builtin):
    """Stochastic gradient descent, with heavy-ball or Nesterov momentum."""
    def __init__(
        self,
        params: Any,
        lr: _Number,
        weight_decay: _Number | None = None,
        momentum: _Number | None = None,
        dampening: _Number = 0,
        nesterov: bool | None = None,
        *,
        sketch: float | Mapping[str, Any] | None = None,
        state_dtype: Any = None,
        rounding: str | None = None,
        groups: Sequence[Mapping[str, Any]] | None = None,
        lr_scales: Mapping[str, float] | None = None,
        replicated: bool | None = None,
    ) -> None: ...

class SGD_AGC(_Builtin):
    """SGD with adaptive gradient clipping, the optimizer of NFNets."""
    def __init__(
        self,
        params: Any,
        lr: _Number,
        weight_decay: _Number | None = None,
        momentum: _Number | None = None,
        dampening: _Number = 0,
        nesterov: bool | None = None,
        clipping: _Number | None = 0.01,
        eps: _Number = 0.001,
        unit_axis: int | None = None,
        *,
        state_dtype: Any = None,
        rounding: str | None = None,
        groups: Sequence[Mapping[str, Any]] | None = None,
        lr_scales: Mapping[str, float] | None = None,
        replicated: bool | None = None,
    ) -> None: ...

class Adam(_Builtin):
    """Adam, with its decoupled-decay and AMSGrad forms."""
    def __init__(
        self,
        params: Any,
        lr: _Number,
        beta1: _Number | None = 0.9,
        beta2: _Number | None = 0.999,
        eps: _Number = 1e-08,
        weight_decay: _Number | None = None,
        use_adamw: bool | None = None,
        amsgrad: bool | None = False,
        eps_root: _Number = 0,
        *,
        betas: tuple[_Number | None, _Number | None] | None = None,
        sketch: float | Mapping[str, Any] | None = None,
        state_dtype: Any = None,
        rounding: str | None = None,
        groups: Sequence[Mapping[str, Any]] | None = None,
        lr_scales: Mapping[str, float] | None = None,
        replicated: bool | None = None,
    ) -> None: ...

class AdamW(_Builtin):
    """Adam with decoupled weight decay: p <- p * (1 - lr * weight_decay), then Adam's step."""
    def __init__(
        self,
        params: Any,
        lr: _Number,
        beta1: _Number | None = 0.9,
        beta2: _Number | None = 0.999,
        eps: _Number = 1e-08,
        weight_decay: _Number | None = 0.01,
        use_adamw: bool | None = True,
        amsgrad: bool | None = False,
        eps_root: _Number = 0,
        *,
        betas: tuple[_Number | None, _Number | None] | None = None,
        sketch: float | Mapping[str, Any] | None = None,
        state_dtype: Any = None,
        rounding: str | None = None,
        groups: Sequence[Mapping[str, Any]] | None = None,
        lr_scales: Mapping[str, float] | None = None,
        replicated: bool | None = None,
    ) -> None: ...

class Adamax(_Builtin):
    """Adam with the infinity norm."""
    def __init__(
        self,
        params: Any,
        lr: _Number = 0.002,
        beta1: _Number = 0.9,
        beta2: _Number = 0.999,
        eps: _Number = 1e-08,
        weight_decay: _Number | None = None,
        *,
        betas: tuple[_Number | None, _Number | None] | None = None,
        state_dtype: Any = None,
        rounding: str | None = None,
        groups: Sequence[Mapping[str, Any]] | None = None,
        lr_scales: Mapping[str, float] | None = None,
        replicated: bool | None = None,
    ) -> None: ...

class RMSProp(_Builtin):
    """RMSProp in TensorFlow 1's form."""
    def __init__(
        self,
        params: Any,
        lr: _Number,
        decay: _Number,
        momentum: _Number | None = None,
        weight_decay: _Number | None = None,
        eps: _Number = 1e-08,
        *,
        sketch: float | Mapping[str, Any] | None = None,
        state_dtype: Any = None,
        rounding: str | None = None,
        groups: Sequence[Mapping[str, Any]] | None = None,
        lr_scales: Mapping[str, float] | None = None,
        replicated: bool | None = None,
    ) -> None: ...

class Adagrad(_Builtin):
    """Adagrad in PyTorch's form."""
    def __init__(
        self,
        params: Any,
        lr: _Number,
        eps: _Number = 1e-10,
        initial_accumulator: _Number = 0,
        weight_decay: _Number | None = None,
        *,
        sketch: float | Mapping[str, Any] | None = None,
        state_dtype: Any = None,
        rounding: str | None = None,
        groups: Sequence[Mapping[str, Any]] | None = None,
        lr_scales: Mapping[str, float] | None = None,
        replicated: bool | None = None,
    ) -> None: ...

class Fromage(_Builtin):
    """Frobenius matched gradient descent: each array moves by a share `lr` of its own norm."""
    def __init__(
        self,
        params: Any,
        lr: _Number,
        weight_decay: _Number | None = None,
        eps: _Number = 1e-05,
        *,
        state_dtype: Any = None,
        rounding: str | None = None,
        groups: Sequence[Mapping[str, Any]] | None = None,
        lr_scales: Mapping[str, float] | None = None,
        replicated: bool | None = None,
    ) -> None: ...

class Muon(_Builtin):
    """Momentum, orthogonalized by Newton-Schulz iteration. For hidden matrices only."""
    def __init__(
        self,
        params: Any,
        lr: _Number,
        momentum: _Number = 0.95,
        weight_decay: _Number | None = None,
        nesterov: bool | None = True,
        scale: Any = "original",
        ns_steps: int = 5,
        eps: _Number = 1e-07,
        stack_axes: int | None = None,
        *,
        state_dtype: Any = None,
        rounding: str | None = None,
        groups: Sequence[Mapping[str, Any]] | None = None,
        lr_scales: Mapping[str, float] | None = None,
        replicated: bool | None = None,
    ) -> None: ...

class SOAP(_Builtin):
    """Adam in the eigenbasis of Shampoo's preconditioner."""
    def __init__(
        self,
        params: Any,
        lr: _Number,
        beta1: _Number = 0.95,
        beta2: _Number = 0.95,
        eps: _Number = 1e-08,
        weight_decay: _Number | None = 0.01,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10000,
        stack_axes: int | None = None,
        *,
        betas: tuple[_Number | None, _Number | None] | None = None,
        state_dtype: Any = None,
        rounding: str | None = None,
        groups: Sequence[Mapping[str, Any]] | None = None,
        lr_scales: Mapping[str, float] | None = None,
        replicated: bool | None = None,
    ) -> None: ...

class SAM(Wrapped):
    """Sharpness-aware minimization: steps with the gradient at a nearby, worse point."""
    def __init__(
        self,
        opt: Optimizer,
        rho: _Number = 0.05,
        adaptive: bool = False,
        *,
        groups: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None: ...

class SkipNonFinite(Wrapped):
    """Skips every step whose gradients hold a NaN or an infinity."""
    def __init__(
        self,
        opt: Optimizer,
    ) -> None: ...

class Accumulate(Wrapped):
    """Updates at every k-th call, with the mean of the k gradients."""
    def __init__(
        self,
        opt: Optimizer,
        k: int,
    ) -> None: ...

class ClipGlobalNorm(Wrapped):
    """Scales the gradients down so that their joint norm is at most `max_norm`."""
    def __init__(
        self,
        opt: Optimizer,
        max_norm: _Number,
    ) -> None: ...

class EMA(Wrapped):
    """Keeps an exponential moving average of the weights, which `eval_params` returns."""
    def __init__(
        self,
        opt: Optimizer,
        decay: _Number,
        warmup: bool = False,
    ) -> None: ...

class Lookahead(Wrapped):
    """Pulls the weights back towards a slow copy after every k-th update."""
    def __init__(
        self,
        opt: Optimizer,
        alpha: _Number = 0.5,
        k: int = 6,
        init_slow: Any = "start",
        *,
        groups: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None: ...
