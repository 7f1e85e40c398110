"""The parameter shapes of the benchmarked models, as Haiku lays them out."""

from collections.abc import Callable

import jax
import numpy as np

Module = dict[str, tuple[int, ...]]
Shapes = dict[str, Module]
Params = dict[str, dict[str, jax.Array]]


def linear(inputs: int, outputs: int) -> Module:
    return {"w": (inputs, outputs), "b": (outputs,)}


def norm(width: int) -> Module:
    return {"scale": (width,), "offset": (width,)}


def conv_and_norm(name: str, size: int, inputs: int, outputs: int) -> Shapes:
    return {f"{name}/conv": {"w": (size, size, inputs, outputs)}, f"{name}/norm": norm(outputs)}


def resnet50(base: int = 64, depths: tuple[int, ...] = (3, 4, 6, 3)) -> Shapes:
    """ResNet-50 for ImageNet: 161 arrays, 25.6M parameters."""
    shapes = conv_and_norm("stem", 7, 3, base)
    inputs = base
    for stage, depth in enumerate(depths):
        width = base * 2**stage
        for block in range(depth):
            name = f"stage_{stage}/block_{block}"
            if block == 0:
                shapes |= conv_and_norm(f"{name}/shortcut", 1, inputs, 4 * width)
            shapes |= conv_and_norm(f"{name}/reduce", 1, inputs, width)
            shapes |= conv_and_norm(f"{name}/spatial", 3, width, width)
            shapes |= conv_and_norm(f"{name}/expand", 1, width, 4 * width)
            inputs = 4 * width
    return shapes | {"head": linear(inputs, 1000)}


def gpt(width: int = 768, layers: int = 6, words: int = 50257) -> Shapes:
    """GPT-2 with 6 layers of width 768 and a tied output: 76 arrays, 81.9M parameters."""
    shapes: Shapes = {
        "tokens": {"embeddings": (words, width)},
        "positions": {"embeddings": (1024, width)},
        "final_norm": norm(width),
    }
    for layer in range(layers):
        shapes |= {
            f"layer_{layer}/attention/norm": norm(width),
            f"layer_{layer}/attention/qkv": linear(width, 3 * width),
            f"layer_{layer}/attention/out": linear(width, width),
            f"layer_{layer}/mlp/norm": norm(width),
            f"layer_{layer}/mlp/up": linear(width, 4 * width),
            f"layer_{layer}/mlp/down": linear(4 * width, width),
        }
    return shapes


def tiny() -> Shapes:
    """1,000 tiny arrays, which show the cost per array."""
    return {f"linear_{index}": linear(8, 8) for index in range(500)}


MODELS: dict[str, Callable[[], Shapes]] = {"resnet50": resnet50, "gpt": gpt, "tiny": tiny}


def abstract(shapes: Shapes) -> Params:
    """Float32 arrays of these shapes, without any memory."""
    return {
        module: {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in arrays.items()}
        for module, arrays in shapes.items()
    }


def random_arrays(shapes: Shapes, seed: int, std: float) -> Params:
    """Normally distributed float32 arrays of these shapes, on the default device."""
    rng = np.random.default_rng(seed)
    return {
        module: {
            name: jax.device_put(std * rng.standard_normal(shape, np.float32))
            for name, shape in arrays.items()
        }
        for module, arrays in shapes.items()
    }


def params_and_grads(shapes: Shapes) -> tuple[Params, Params]:
    return random_arrays(shapes, 0, std=1), random_arrays(shapes, 1, std=0.1)
