"""Fine-tunes an ImageNet ResNet-18: first a new head alone, then every layer at its own rate.

    uv run examples/finetune.py

The weights are timm's, from Wightman, Touvron and Jégou, "ResNet strikes back", 2021.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import resnet
import run_length
from huggingface_hub import hf_hub_download
from images import Split, batches, load
from safetensors import SafetensorError
from safetensors.numpy import load_file
from tqdm import tqdm

import nfopt

MODEL = "timm/resnet18.a1_in1k"
TORCH_LOGITS = [-3.47371, -8.54961, -5.42126, -6.78707]  # its first for `resnet.probe()`, in timm
DEFAULT_CONFIG = Path(__file__).parent.parent / "configs" / "resnet.yaml"
BATCH_SIZE, EVAL_BATCH_SIZE = 16, 120
SIDE = 80  # At 64, the last maps are smaller than their kernels, which is very slow on a CPU.


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--config", type=Path, default=DEFAULT_CONFIG, help="default: configs/resnet.yaml")
    add("--data", type=Path, help="an .npz, or a folder of IDX files; default: the digits")
    add("--weights", type=Path, help=f"a .safetensors file; default: {MODEL}, from the Hub")
    add("--head-steps", type=int, default=150, help="with the rest frozen; default: 150")
    add("--steps", type=int, default=150, help="default: 150, as the config's schedule lasts")
    add("--seed", type=int, default=0, help="for the batches; default: 0")
    return parser.parse_args(argv)


def pretrained(file: Path | None) -> tuple[hk.Params, hk.State]:
    """The weights in that file; or those from the Hub, checked against PyTorch's forward pass."""
    variables = resnet.from_torch(load_file(file or hf_hub_download(MODEL, "model.safetensors")))
    if file is None:
        apply = jax.jit(resnet.resnet(1000).apply, static_argnums=3)
        with jax.default_matmul_precision("highest"):
            logits = apply(*variables, resnet.probe(), False)[0][0, : len(TORCH_LOGITS)]
        if (apart := np.abs(logits - np.array(TORCH_LOGITS)).max()) > 1e-3:
            raise ValueError(f"{MODEL} gives logits that are {apart:.1g} from those in PyTorch")
        print(f"{MODEL} gives PyTorch's logits, within {apart:.0e}")
    return variables


def enlarged(images: jax.Array) -> jax.Array:
    """Of the size that the net is given, and in colour."""
    if images.shape[-1] not in (1, 3):
        raise ValueError(f"the images have {images.shape[-1]} channels, and the net takes 1 or 3")
    images = jax.image.resize(images, (len(images), SIDE, SIDE, images.shape[-1]), "linear")
    return jnp.broadcast_to(images, (len(images), SIDE, SIDE, 3))


def train(
    step: nfopt.TrainStep, state: nfopt.TrainState, stream: Iterator[Split], steps: int
) -> nfopt.TrainState:
    for batch in (bar := tqdm(itertools.islice(stream, steps), total=steps)):
        state, metrics = step(state, batch)
        bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
    return state


def finetune(args: argparse.Namespace) -> None:
    data = load(args.data)
    net, stream = resnet.resnet(data.num_classes), batches(data.train, BATCH_SIZE, args.seed)
    params, model_state = pretrained(args.weights)
    shapes = {"w": (resnet.WIDTHS[-1], data.num_classes), "b": (data.num_classes,)}
    params = {**params, "head": {name: np.zeros(x, np.float32) for name, x in shapes.items()}}

    def loss_fn(params: hk.Params, state: hk.State, rng: jax.Array, batch: Split) -> tuple:
        logits, state = net.apply(params, state, enlarged(batch.images), True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean(), state

    predict = jax.jit(lambda variables, x: net.apply(*variables, enlarged(x), False)[0].argmax(-1))

    def accuracy(variables: tuple[hk.Params, hk.State]) -> float:
        images, labels = data.test
        parts = np.split(images, range(EVAL_BATCH_SIZE, len(images), EVAL_BATCH_SIZE))
        return float(np.mean(np.concatenate([predict(variables, x) for x in parts]) == labels))

    model = nfopt.read_model(net.apply, params, model_state, enlarged(data.test.images[:1]), True)
    opt = run_length.optimizer_for(model, args.config, args.steps)  # A slip shows at once.
    groups = {"head": {"match": "head/*"}, "body": {"frozen": True}}
    head_opt = nfopt.AdamW(model, nfopt.CosineDecay(0, 0.03, args.head_steps), groups=groups)
    step = nfopt.make_train_step(loss_fn, nfopt.EMA(head_opt, 0.9))
    state = step.init(jax.random.key(args.seed), params, model_state)
    state = train(step, state, stream, args.head_steps)
    print(f"test accuracy, with a new head: {accuracy(step.eval_variables(state)):.3f}", flush=True)

    # count=0 starts the config's schedule. The features are about to change under the head, so it
    # starts afresh with the layers below it. The average of BatchNorm's statistics carries over.
    print(opt.describe(), flush=True)
    step = nfopt.make_train_step(loss_fn, opt)
    state = train(step, step.adopt(state, reset="head/*", count=0), stream, args.steps)
    print(f"test accuracy: {accuracy(step.eval_variables(state)):.3f}")


def main(argv: list[str] | None = None) -> None:
    try:
        finetune(parse_args(argv))
    except (OSError, ValueError, SafetensorError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
