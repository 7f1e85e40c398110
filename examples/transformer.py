"""Trains a small word-level transformer with the optimizer of any config.

uv run examples/transformer.py --config configs/muon.yaml --text FILE
"""

import math
import sys
from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import text
from tqdm import trange

import nfopt

DEFAULT_CONFIG = Path(__file__).parent.parent / "configs" / "muon.yaml"
VOCABULARY = 1000  # the most common words; all others count as one
LENGTH = 32
WIDTH = 64
HEADS = 4
LAYERS = 2
BATCH_SIZE = 16


class Block(hk.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = hk.Linear(3 * WIDTH, name="qkv")(hk.RMSNorm(-1)(x))
        q, k, v = jnp.split(qkv.reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = x + hk.Linear(WIDTH, name="out")(attended.reshape(x.shape))
        hidden = jax.nn.relu(hk.Linear(4 * WIDTH, name="up")(hk.RMSNorm(-1)(x)))
        return x + hk.Linear(WIDTH, name="down")(hidden)


@hk.transform
def model(windows: jax.Array) -> jax.Array:
    """The mean loss of predicting each word of a window from those before it."""
    ids = jnp.where(windows < VOCABULARY, windows, text.UNKNOWN)
    init = hk.initializers.TruncatedNormal(0.1)
    x = hk.Embed(VOCABULARY, WIDTH, w_init=init, name="words")(ids[:, :-1])
    x = x + hk.Embed(LENGTH, WIDTH, w_init=init, name="places").embeddings[None]
    for layer in range(LAYERS):
        x = Block(name=f"block_{layer}")(x)
    logits = hk.Linear(VOCABULARY, name="head")(hk.RMSNorm(-1)(x)).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


_init = jax.jit(model.init)


def init_params(seed: int) -> hk.Params:
    return _init(jax.random.key(seed), np.zeros((1, LENGTH + 1), np.int32))


def validation_loss(params: hk.Params, ids: np.ndarray) -> float:
    return text.mean_loss(model.apply, params, text.windows(ids, LENGTH + 1)[::LENGTH], 64)


def main() -> None:
    args = text.parse_args(__doc__, DEFAULT_CONFIG)
    try:
        corpus = text.load(args.text)
        params = init_params(args.seed)
        opt = nfopt.from_config(params, args.config)
        print(opt.describe(), flush=True)
        step = nfopt.make_train_step(model, opt)
        stream = text.batches(text.windows(corpus.train, LENGTH + 1), BATCH_SIZE, args.seed)
        steps = trange(args.steps, unit="step")
        state = text.train(step, params, stream, args.seed, steps, plot=args.plot)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    loss = validation_loss(step.eval_variables(state)[0], corpus.valid)
    print(f"validation loss: {loss:.3f} (perplexity {math.exp(min(loss, 700)):.1f})")


if __name__ == "__main__":
    main()
