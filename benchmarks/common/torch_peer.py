"""PyTorch's fused or foreach optimizers as peers, on the kind of device that JAX uses."""

import importlib.util
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from common.models import Params
from common.timing import STALL_PRODUCTS, STALL_SIZE, Runner


@dataclass(frozen=True)
class Torch:
    """A class of `torch.optim` with its arguments. `start` fills buffers, by name."""

    name: str
    arguments: dict[str, Any]
    start: dict[str, float] = field(default_factory=dict)
    clip_norm: float | None = None


def torch_device() -> str | None:
    """`None` if PyTorch is not installed, or cannot run where JAX does."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    backend = jax.default_backend()
    return "cpu" if backend == "cpu" else "cuda" if torch.cuda.is_available() else None


class TorchPeer(Runner):
    """Has the members of `timing.Peer` that timing and the check of agreement use."""

    def __init__(self, spec: Torch, params: Params, grads: Params) -> None:
        import torch

        self.spec, self.device = spec, torch_device()
        self.tree = jax.tree.map(lambda x: torch.tensor(np.array(x), device=self.device), params)
        self.tensors = jax.tree.leaves(self.tree)
        arguments = spec.arguments
        if (spec.name, self.device) == ("Adagrad", "cuda"):  # It is fused for CPUs only.
            arguments = arguments | {"fused": False, "foreach": True}
        self.optimizer = getattr(torch.optim, spec.name)(self.tensors, **arguments)
        for tensor, grad in zip(self.tensors, jax.tree.leaves(grads), strict=True):
            tensor.grad = torch.tensor(np.array(grad), device=self.device)
            if spec.start:
                buffers = {name: torch.full_like(tensor, x) for name, x in spec.start.items()}
                self.optimizer.state[tensor] = {"step": torch.tensor(0.0), **buffers}

    @property
    def params(self) -> Params:
        return jax.tree.map(lambda tensor: tensor.cpu().numpy(), self.tree)

    def launch(self, steps: int) -> None:
        import torch

        for _ in range(steps):
            if self.spec.clip_norm:
                torch.nn.utils.clip_grad_norm_(self.tensors, self.spec.clip_norm, foreach=True)
            self.optimizer.step()

    def wait(self) -> None:
        import torch

        if self.device == "cuda":
            torch.cuda.synchronize()

    def stall(self, units: int) -> Any:
        import torch

        x = torch.eye(STALL_SIZE, dtype=torch.bfloat16, device=self.device)
        for _ in range(units * STALL_PRODUCTS):
            x @ x
        done = torch.cuda.Event()
        done.record()
        return SimpleNamespace(is_ready=done.query, block_until_ready=done.synchronize)
