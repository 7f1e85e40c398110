"""Trains a word-level language model whose embedding has sparse gradients and sketched state.

uv run examples/language_model.py --config configs/language_model.yaml --text FILE
"""

import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import curves
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import run_length
import text
from tqdm import trange

import nfopt

DEFAULT_CONFIG = Path(__file__).parent.parent / "configs" / "language_model.yaml"
CONTEXT = 3
WIDTH = 64
HIDDEN = 128
BATCH_SIZE = 256
# The model reads every word but predicts only the most common ones, and "another word" for the
# rest. A softmax over the whole vocabulary would have a dense gradient, and take all the time.
PREDICTED = 2000


def language_model(vocabulary: int) -> hk.Transformed:
    """The mean loss of predicting each window's last word from the others. Plain Haiku."""

    def loss(windows: jax.Array) -> jax.Array:
        init = hk.initializers.TruncatedNormal(0.1)
        x = hk.Embed(vocabulary, WIDTH, w_init=init, name="embed")(windows[:, :-1])
        x = jax.nn.relu(hk.Linear(HIDDEN, name="hidden")(x.reshape(len(x), -1)))
        logits = hk.Linear(min(vocabulary, PREDICTED), name="head")(x)
        targets = jnp.where(windows[:, -1] < PREDICTED, windows[:, -1], text.UNKNOWN)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    return hk.transform(loss)


def init_params(model: hk.Transformed, seed: int) -> hk.Params:
    return jax.jit(model.init)(jax.random.key(seed), np.zeros((1, CONTEXT + 1), np.int32))


def read_model(model: hk.Transformed, params: hk.Params) -> nfopt.Model:
    return nfopt.read_model(model.apply, params, None, np.zeros((1, CONTEXT + 1), np.int32))


def train(
    step: nfopt.TrainStep,
    params: hk.Params,
    ids: np.ndarray,
    seed: int,
    steps: Iterable[int],
    overrides: dict[str, Any] | None = None,
    log: curves.Curves | None = None,
) -> nfopt.TrainState:
    stream = text.batches(text.windows(ids, CONTEXT + 1), BATCH_SIZE, seed)
    return text.train(step, params, stream, seed, steps, lambda itr: overrides, log)


def perplexity(model: hk.Transformed, params: hk.Params, ids: np.ndarray) -> float:
    loss = text.mean_loss(model.apply, params, text.windows(ids, CONTEXT + 1), 1024)
    return math.exp(min(loss, 700))


def megabytes(tree: object) -> float:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) / 1e6


def main() -> None:
    args = text.parse_args(__doc__, DEFAULT_CONFIG)
    try:
        corpus = text.load(args.text)
        model = language_model(corpus.vocabulary)
        params = init_params(model, args.seed)
        log = curves.Curves(args.plot, args.log)
        opt = run_length.optimizer_for(read_model(model, params), args.config, args.steps)
        opt = log.watching(opt)
        print(opt.describe())
        print(f"{len(corpus.train):,} training words, {corpus.vocabulary:,} distinct", flush=True)
        step = nfopt.make_train_step(model, opt, sparse="*/embeddings")
        steps = trange(args.steps, unit="step")
        state = train(step, params, corpus.train, args.seed, steps, log=log)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    table_state = megabytes(state.opt_states.get("embed"))
    print(
        f"state memory: {megabytes(state.opt_states):.2f} MB, of which the embedding has "
        f"{table_state:.2f} MB (dense Adam: {2 * megabytes(params['embed']):.2f} MB)"
    )
    trained, _ = step.eval_variables(state)
    print(f"validation perplexity: {perplexity(model, trained, corpus.valid):.1f}")


if __name__ == "__main__":
    main()
