"""ResNet-18 in Haiku, named and padded as in timm and torchvision, to take their weights.

Its parameters are `conv1/w`, `bn1/{scale,offset}`, `layer<1 to 4>_<0 or 1>/...` and `head/{w,b}`.
`hk.nets.ResNet18` would not do: it pads strided convolutions on one side only.
"""

from collections.abc import Mapping

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

WIDTHS = (64, 128, 256, 512)
_THEIR_NAMES = {"w": "weight", "b": "bias", "scale": "weight", "offset": "bias"}
_LONG_AGO = 10_000  # Haiku corrects the bias of a young average, and theirs are not young.


def conv(x: jax.Array, width: int, size: int, stride: int, name: str) -> jax.Array:
    padding = [(size // 2, size // 2)] * 2
    return hk.Conv2D(width, size, stride, padding=padding, with_bias=False, name=name)(x)


def norm(x: jax.Array, is_training: bool, name: str) -> jax.Array:
    return hk.BatchNorm(True, True, decay_rate=0.9, name=name)(x, is_training)


class Block(hk.Module):
    def __call__(self, x: jax.Array, width: int, is_training: bool) -> jax.Array:
        stride = width // x.shape[-1]
        y = jax.nn.relu(norm(conv(x, width, 3, stride, "conv1"), is_training, "bn1"))
        y = norm(conv(y, width, 3, 1, "conv2"), is_training, "bn2")
        if stride > 1:
            x = norm(conv(x, width, 1, stride, "downsample_0"), is_training, "downsample_1")
        return jax.nn.relu(x + y)


def resnet(num_classes: int) -> hk.TransformedWithState:
    """Its `apply(params, state, images, is_training)` gives the logits of NHWC images in colour."""

    def forward(images: jax.Array, is_training: bool) -> jax.Array:
        x = jax.nn.relu(norm(conv(images, WIDTHS[0], 7, 2, "conv1"), is_training, "bn1"))
        padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
        for layer, width in enumerate(WIDTHS, 1):
            for block in range(2):
                x = Block(f"layer{layer}_{block}")(x, width, is_training)
        return hk.Linear(num_classes, name="head")(x.mean((1, 2)))

    return hk.without_apply_rng(hk.transform_with_state(forward))


def from_torch(weights: Mapping[str, np.ndarray]) -> tuple[hk.Params, hk.State]:
    """The params and the state, from a PyTorch state dict as NumPy arrays."""

    unread = {key for key, x in weights.items() if x.ndim}  # The scalars count batches.

    def read(module: str, name: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
        module, _, average = module.partition("/~/")
        if name == "counter":
            return np.array(_LONG_AGO, like.dtype)
        own = f"running_{average.removesuffix('_ema')}" if average else _THEIR_NAMES[name]
        key = f"{'fc' if module == 'head' else module.replace('/', '.').replace('_', '.')}.{own}"
        unread.discard(key)
        array = weights.get(key, np.empty(0))
        array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T  # theirs: outputs first
        if array.squeeze().shape != tuple(n for n in like.shape if n != 1):
            raise ValueError(f"not a ResNet-18: {key} is missing or differs")
        return array.reshape(like.shape).astype(like.dtype)

    net = resnet(len(weights.get("fc.bias", [0])))
    shapes = jax.eval_shape(lambda: net.init(jax.random.key(0), jnp.ones((1, 32, 32, 3)), True))
    params, state = (hk.data_structures.map(read, tree) for tree in shapes)
    if unread:
        raise ValueError(f"not a ResNet-18: it has no place for {min(unread)}")
    return params, state


def probe() -> np.ndarray:
    """An image on which to compare with PyTorch. No library's generator decides it."""
    return np.sin(np.arange(64 * 64 * 3, dtype=float) ** 2).reshape(1, 64, 64, 3).astype(np.float32)
