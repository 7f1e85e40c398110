"""`make_train_step`: checks its arguments, and picks the way to run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

import jax
import jax.numpy as jnp

from nfopt.arrays import devices as device_axis, shardings
from nfopt.arrays.trees import PyTree
from nfopt.autodiff import ON_DENSE, find_tables
from nfopt.engine import obstacles
from nfopt.engine.placement import Placement
from nfopt.errors import NfoptError
from nfopt.hypers import Hyper
from nfopt.optimizers.base import Optimizer
from nfopt.optimizers.holder import engine_of
from nfopt.train import reductions, scaling
from nfopt.train.batches import BatchAxes
from nfopt.train.body import PureStep
from nfopt.train.loss import Loss
from nfopt.train.step import TrainStep

_COMPUTE_DTYPES = tuple(map(jnp.dtype, (jnp.float16, jnp.bfloat16, jnp.float32)))


def make_train_step(
    loss_fn: Any,
    opt: Optimizer,
    *,
    devices: int | Sequence[Any] | None = None,
    mesh: jax.sharding.Mesh | None = None,
    shard_states: bool = False,
    micro_batches: int = 1,
    weight: Callable[[PyTree], Any] | None = None,
    compute_dtype: Any = None,
    share_perturbation: bool = False,
    sparse: str | Sequence[str] | None = None,
    on_dense: Literal["error", "dense"] = "error",
    axis_name: str | tuple[str, ...] | None = None,
    fsdp: bool = False,
    offload: bool = False,
    loss_scale: bool | float = False,
    with_step: bool = False,
    batch_axis: PyTree = 0,
    reduce: Mapping[str, str] | None = None,
    update_in_backward: bool = False,
) -> TrainStep:
    """Makes a compiled step that donates its state: `state, metrics = step(state, batch)`.

    Examples:
        >>> import jax, jax.numpy as jnp, nfopt
        >>> def loss_fn(params, rng, batch):
        ...     return jnp.mean((params["w"] - batch) ** 2)
        >>> params = {"w": jnp.zeros(())}
        >>> step = nfopt.make_train_step(loss_fn, nfopt.SGD(params, lr=0.5), micro_batches=2)
        >>> state, metrics = step(step.init(jax.random.key(0), params), jnp.array([1.0, 3.0]))
        >>> float(metrics["loss"]), float(state.params["w"])
        (5.0, 2.0)

    Args:
        loss_fn: A transformed Haiku function, or a function like its `apply`:
            `loss_fn(params, rng, batch) -> out`, or with a model state
            `loss_fn(params, state, rng, batch) -> (out, state)`. `out` is the loss, or
            `(loss, metrics)` with a dict of arrays. `hk.without_apply_rng` may drop `rng`.
        opt: Any optimizer, with any wrappers.
        devices: Local devices, or their number, to pmap over. `None` is jit on one device.
        mesh: A mesh to run on instead. The batch is split over its axis `axis_name`, with the
            results of pmap over that many devices. Params keep any sharding that they have on it.
        shard_states: On a mesh, splits the optimizer's buffers over that axis too (ZeRO-1).
        micro_batches: The number of slices that each device takes one after another.
        weight: `weight(batch)` is what the loss is a mean over, such as a count of tokens. A split
            batch needs it only if the loss has no single divisor. Accumulate weighs calls by it.
        compute_dtype: `jnp.bfloat16` rounds the trained params, and what the model feeds to
            its products. The stored params, gradients and model state keep their types.
            `jnp.float16` also needs `loss_scale`.
        share_perturbation: For SAM, perturb once, by the whole batch's gradient. By default each
            device and micro-batch perturbs by its own.
        sparse, on_dense: Globs for tables that get sparse gradients, as in `value_and_grad`.
        axis_name: The data axis, for collectives in the model. By default, the mesh's first, or
            `"devices"` under pmap. On a mesh, it may be a tuple of axes.
        fsdp: On a mesh, splits the params, gradients and buffers over the data axis, but for small
            params and those with a sharding of their own. The loss then sees the whole batch, as
            in a plain jit, so it may constrain shardings, and has no axis for collectives.
        offload: Keeps the optimizer's buffers in pinned host memory. Not under pmap.
        loss_scale: Scales the loss dynamically, as PyTorch's GradScaler does, from this number or,
            if `True`, from 2^16. A step whose gradients overflow is skipped, and halves the scale.
        with_step: Passes the loss the keyword `step`, the number of calls before this one.
        batch_axis: The axis of the examples. It may be a tree like the batch, with `None` for what
            every part sees whole.
        reduce: How the parts of a split batch make a result, where the step cannot tell or is to
            be overruled. From `loss`, a metric's name or a glob on the model state's paths, to
            `"mean"`, `"sum"`, `"max"`, `"min"`, `"join"` or `"first"`.
        update_in_backward: Updates each layer as soon as its gradient is complete, and drops that
            gradient. Clipping, skipping and loss scaling then cost a second backward pass.
    """
    Hyper(kind="flag").check("with_step", with_step)
    loss = Loss.of(loss_fn, bool(with_step))
    if not callable(loss.function) or not isinstance(opt, Optimizer):
        raise NfoptError(
            "make_train_step takes a loss function and then an nfopt optimizer; got a "
            f"{type(loss_fn).__name__} and a {type(opt).__name__}."
        )
    Hyper(within="[1, inf)", kind="whole").check("micro_batches", micro_batches)
    if weight is not None and not callable(weight):
        raise NfoptError(f"weight must be a function of the batch, got {weight!r}.")
    scale = scaling.starting_scale(loss_scale)
    _check_compute_dtype(compute_dtype, is_scaled=scale is not None)
    plan = engine_of(opt).plan
    if share_perturbation and not plan.wrapper_with(lambda cls: cls.perturbs):
        raise NfoptError("share_perturbation is for SAM, and this optimizer has none.")
    ON_DENSE.check("on_dense", on_dense)
    if sparse is None and on_dense != "error":
        raise NfoptError("on_dense is for sparse tables, and sparse= names none.")
    tables = set() if sparse is None else find_tables(sparse, plan.tree.shapes, plan.tree.unboxed)
    trained_tables = frozenset(tables & plan.trained.keys())
    settings = (int(micro_batches), weight, compute_dtype, scale, share_perturbation)
    placement = _placement(devices, mesh, axis_name, bool(shard_states), bool(fsdp), bool(offload))
    splitting = (
        placement,
        BatchAxes(batch_axis),
        reductions.checked({} if reduce is None else reduce),
    )
    Hyper(kind="flag").check("update_in_backward", update_in_backward)
    if in_backward := bool(update_in_backward):
        _check_in_backward(opt, micro_batches, placement)
    body = PureStep(loss, opt, *settings, trained_tables, on_dense, *splitting, in_backward)
    return TrainStep(body)


def _check_in_backward(opt: Optimizer, micro_batches: int, placement: Placement) -> None:
    if micro_batches > 1:
        raise NfoptError(
            "Micro-batches add up a whole gradient, which update_in_backward never has. Drop one "
            "of the two."
        )
    if placement.mesh is not None and not placement.fsdp:
        raise NfoptError(
            "Plain data parallelism averages whole gradients, which update_in_backward never has. "
            "Pass a mesh and fsdp=True, or run on one device."
        )
    if type(opt).step is not Optimizer.step and not engine_of(opt).plan.wrappers:
        raise NfoptError(
            f"{type(opt).__name__}.step takes the whole gradient, which update_in_backward never "
            "has. Put its maths in a rule."
        )
    obstacles.check_optimizer(engine_of(opt).spec)


def _placement(
    devices: int | Sequence[Any] | None,
    mesh: jax.sharding.Mesh | None,
    axis_name: str | tuple[str, ...] | None,
    shard_states: bool,
    fsdp: bool,
    offload: bool,
) -> Placement:
    if mesh is not None:
        if devices is not None or not isinstance(mesh, jax.sharding.Mesh):
            raise NfoptError("Give either devices, for pmap, or mesh, a jax.sharding.Mesh.")
        axis_name = mesh.axis_names[0] if axis_name is None else axis_name
        axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
        shardings.axis_names(mesh, axis_name)
        return Placement(mesh, axis_name, zero=shard_states, fsdp=fsdp, offloads=offload)
    if shard_states or fsdp:
        name = "fsdp" if fsdp else "shard_states"
        raise NfoptError(f"{name} needs a mesh. Pass mesh=jax.make_mesh((n,), ('data',)).")
    if devices is None:
        if axis_name is not None:
            raise NfoptError("axis_name needs devices or a mesh. For one device, pass devices=1.")
        return Placement(offloads=offload)
    if offload:
        raise NfoptError("offload does not work under pmap. Pass a mesh in place of devices.")
    axis_name = axis_name or device_axis.AXIS_NAME
    return Placement(device_axis.line(_pick_devices(devices), axis_name), axis_name, is_pmap=True)


def _check_compute_dtype(dtype: Any, is_scaled: bool) -> None:
    if dtype is not None and dtype not in _COMPUTE_DTYPES:
        raise NfoptError(f"compute_dtype must be float16, bfloat16 or float32, got {dtype!r}.")
    if dtype == jnp.dtype(jnp.float16) and not is_scaled:
        raise NfoptError(
            "compute_dtype=float16 needs loss scaling, or small gradients round to 0. Pass "
            "loss_scale=True too, or use bfloat16."
        )


def _pick_devices(devices: int | Sequence[Any]) -> list[Any]:
    local = jax.local_devices()
    chosen = list(devices) if isinstance(devices, Iterable) else None
    if chosen is not None and all(map(device_axis.is_local, chosen)):
        count, local = len(chosen), chosen or local
    elif isinstance(devices, Integral) and not isinstance(devices, bool):
        count = int(devices)
    else:
        raise NfoptError(
            f"devices must be a whole number or some of jax.local_devices(), got {devices!r}."
        )
    if not 1 <= count <= len(local):
        raise NfoptError(
            f"{count} devices were asked for, and this process has {len(local)}. To simulate more "
            "on a CPU, set JAX_NUM_CPU_DEVICES before JAX starts."
        )
    chosen = chosen or local[:count]
    if jax.process_count() > 1 and chosen != jax.local_devices():
        raise NfoptError(
            "With several hosts, pmap averages over them only if devices are all the local ones, "
            f"in order: pass devices={jax.local_device_count()}. To train on fewer, pass a mesh "
            "of those that take part, on every host."
        )
    return chosen
