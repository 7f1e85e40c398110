"""Fine-tunes a GPT-2 on a text file, and writes a folder that `transformers` loads.

    uv run examples/finetune_lm.py --text FILE

The default is DistilGPT2, by Hugging Face, with bfloat16 params and no stored gradient.
"""

import argparse
import functools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpt2
import haiku as hk
import jax
import numpy as np
import optax
import pretrained
import run_length
import text
from safetensors import SafetensorError
from tqdm import trange

import nfopt

MODEL = "distilbert/distilgpt2"
DEFAULT_CONFIG = Path(__file__).parent.parent / "configs" / "finetune_lm.yaml"
STEPS, BATCH_SIZE, LENGTH = 50, 4, 128
EVAL_WINDOWS = 48  # spread evenly over the held-out text
SNAPSHOTS = 5  # each a 25th of the run after the last


def loss(config: gpt2.Config, params: hk.Params, rng: Any, windows: jax.Array) -> jax.Array:
    logits = gpt2.gpt2(config).apply(params, windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


loss_of = functools.cache(lambda config: functools.partial(loss, config))


def read_model(config: gpt2.Config, params: hk.Params) -> nfopt.Model:
    return nfopt.read_model(gpt2.gpt2(config).apply, params, gpt2.probe(config))


def validation_loss(config: gpt2.Config, params: hk.Params, windows: np.ndarray) -> float:
    some = windows[:: math.ceil(len(windows) / EVAL_WINDOWS)]
    return text.mean_loss(loss_of(config), jax.device_put(params), some, BATCH_SIZE)


def train(
    step: nfopt.TrainStep,
    params: hk.Params,
    stream: Iterator[np.ndarray],
    steps: int,
    overrides: dict[str, float] | None = None,
) -> tuple[nfopt.TrainState, hk.Params]:
    """The last state, and the mean of a few snapshots from the end of the run.

    That mean is kept on the host, where an EMA would take 4 bytes a parameter on the device.
    """
    snapshots = range(steps, 0, -math.ceil(steps / 25))[:SNAPSHOTS]
    state, total = step.init(jax.random.key(0), params), jax.tree.map(lambda _: 0, params)
    for itr in trange(1, steps + 1, unit="step"):
        state, metrics = step(state, next(stream), overrides=overrides)
        if not math.isfinite(metrics["loss"]) and "skipped_steps" not in metrics:
            raise ValueError(f"the loss is {metrics['loss']} at step {itr}; try a lower lr")
        if itr in snapshots:
            weights, _ = step.eval_variables(state)
            total = jax.tree.map(lambda x, y: x + np.asarray(y, np.float32), total, weights)
    return state, jax.tree.map(lambda x: x / len(snapshots), total)


def bytes_each(state: nfopt.TrainState) -> float:
    """What the params and the optimizer's states hold between steps, for each parameter."""
    held = sum(x.nbytes for x in jax.tree.leaves((state.params, state.opt_states)))
    return held / hk.data_structures.tree_size(state.params)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--text", type=Path, help="a UTF-8 file; default: the Python documentation")
    add("--model", default=MODEL, help=f"a GPT-2 on the Hub, or a folder; default: {MODEL}")
    add("--output", type=Path, default=Path("finetuned"), help="a new folder; default: finetuned")
    add("--config", type=Path, default=DEFAULT_CONFIG, help="default: configs/finetune_lm.yaml")
    add("--steps", type=int, default=STEPS, help=f"default: {STEPS}")
    add("--batch-size", type=int, default=BATCH_SIZE, help=f"default: {BATCH_SIZE}")
    add("--length", type=int, default=LENGTH, help=f"tokens in an example; default: {LENGTH}")
    add("--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="of the params")
    add("--update-in-backward", action=argparse.BooleanOptionalAction, default=True)
    add("--seed", type=int, default=0, help="for the batches; default: 0")
    args = parser.parse_args(argv)
    if args.steps < 2 or min(args.batch_size, args.length) < 1 or args.seed < 0:
        parser.error("the least --steps is 2, --batch-size and --length 1, and --seed 0")
    return args


def finetune(args: argparse.Namespace) -> None:
    args.output.mkdir(parents=True, exist_ok=True)
    if any(args.output.iterdir()):
        raise ValueError(f"{args.output} is not empty; name a new folder with --output")
    words, original = text.read(args.text), pretrained.load(args.model)
    print(pretrained.check_logits(args.model, original))
    config, ids = original.config, original.encode(words)
    length = min(args.length, config.n_positions)
    if len(ids) < (least := 10 * (length + 1)):
        raise ValueError(f"the text has {len(ids)} tokens; give {least}, or a lower --length")
    training, held_out = (text.cut(part, length) for part in np.split(ids, [-len(ids) // 10]))

    params = jax.tree.map(lambda x: x.astype(args.dtype), original.params)
    opt = run_length.optimizer_for(read_model(config, params), args.config, args.steps, shrink=True)
    step = nfopt.make_train_step(loss_of(config), opt, update_in_backward=args.update_in_backward)
    print(opt.describe())
    before = validation_loss(config, original.params, held_out)
    print(f"perplexity before: {math.exp(before):.2f}", flush=True)

    stream = text.batches(training, args.batch_size, args.seed)
    state, averaged = train(step, params, stream, args.steps)
    original.save(averaged, args.output)
    after = validation_loss(config, averaged, held_out)
    print(f"perplexity after: {math.exp(min(after, 700)):.2f}")
    print(f"The params and the optimizer held {bytes_each(state):.2f} bytes for each parameter.")
    print(f"The model is in {args.output}.")


def main(argv: list[str] | None = None) -> None:
    try:
        finetune(parse_args(argv))
    except (OSError, ValueError, SafetensorError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
