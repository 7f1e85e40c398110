"""A small normalizer-free residual network in Haiku, after Brock et al. (arXiv:2102.06171).

Its parameters are `stem/{w,gain,b}`, `block_N/{conv_0,conv_1,shortcut}/{w,gain,b}`,
`block_N/skip_gain` and `head/{w,b}`.
"""

import math

import haiku as hk
import jax
import jax.numpy as jnp

STEM_WIDTH = 16
BLOCK_WIDTHS = (32, 64)
ALPHA = 0.2  # how much each residual branch adds to the signal
RELU_GAIN = math.sqrt(2 / (1 - 1 / math.pi))  # restores unit variance after a ReLU


def activation(x: jax.Array) -> jax.Array:
    return RELU_GAIN * jax.nn.relu(x)


class StandardizedConv(hk.Module):
    """A convolution whose filters each have zero mean and a learned norm, `gain`."""

    def __init__(self, width: int, size: int, stride: int = 1, *, name: str) -> None:
        super().__init__(name=name)
        self.width, self.size, self.stride = width, size, stride

    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.width)
        w = hk.get_parameter("w", shape, init=hk.initializers.VarianceScaling())
        gain = hk.get_parameter("gain", (self.width,), init=jnp.ones)
        b = hk.get_parameter("b", (self.width,), init=jnp.zeros)

        w = w - w.mean((0, 1, 2))
        w = w * gain * jax.lax.rsqrt(jnp.maximum(jnp.square(w).sum((0, 1, 2)), 1e-4))
        strides, layout = (self.stride, self.stride), ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, w, strides, "SAME", dimension_numbers=layout) + b


class Block(hk.Module):
    """A residual block that halves the image. Its branch starts switched off (skip-init)."""

    def __init__(self, width: int, *, name: str) -> None:
        super().__init__(name=name)
        self.width = width

    def __call__(self, x: jax.Array) -> jax.Array:
        x = activation(x)
        shortcut = StandardizedConv(self.width, 2, stride=2, name="shortcut")(x)
        branch = StandardizedConv(self.width, 3, stride=2, name="conv_0")(x)
        branch = StandardizedConv(self.width, 3, name="conv_1")(activation(branch))
        return shortcut + ALPHA * hk.get_parameter("skip_gain", (), init=jnp.zeros) * branch


def convnet(num_classes: int, widen: int = 1) -> hk.Transformed:
    """Returns `init(key, images)` and `apply(params, images) -> logits`, for any NHWC images."""

    def forward(images: jax.Array) -> jax.Array:
        x = StandardizedConv(widen * STEM_WIDTH, 3, name="stem")(images)
        for index, width in enumerate(BLOCK_WIDTHS):
            x = Block(widen * width, name=f"block_{index}")(x)
        return hk.Linear(num_classes, name="head")(activation(x).mean((1, 2)))

    return hk.without_apply_rng(hk.transform(forward))
