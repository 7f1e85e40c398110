"""Perplexity of the example language model with exact, lazy and sketched embedding state.

    uv run benchmarks/trained.py sketch_quality --train TRAIN.txt --valid VALID.txt

The first half of the validation text picks rates, and the second half gives the figures.
"""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

import numpy as np

import nfopt

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import language_model as lm
import text

LR = 5e-3
TABLE_FACTORS = (
    1.0,
    2.0,
    4.0,
    8.0,
)  # on the embedding's rate; every tuned method gets the same search
V = {"size": 0.2, "buffers": ["exp_avg_sq"]}
BOTH = {"size": 0.2}
CLEANED = {"clean_every": 100, "clean_factor": 0.5}
BASELINE = "Lazy Adam"

# The embedding's group, and the most that perplexity may exceed the baseline's.
METHODS: dict[str, tuple[dict[str, Any], float | None]] = {
    BASELINE: ({}, None),
    "Dense Adam": ({}, None),
    "v sketched": ({"sketch": V}, 0.02),
    "m and v sketched": ({"sketch": BOTH}, 0.06),
    "v sketched, cleaned": ({"sketch": V | CLEANED}, 0.02),
    "m and v sketched, cleaned": ({"sketch": BOTH | CLEANED}, 0.06),
    "Frozen embedding": ({"frozen": True}, None),
}


def measure(name: str, corpus: text.Corpus, steps: int, seeds: int) -> dict[str, Any]:
    model, (group, _) = lm.language_model(corpus.vocabulary), METHODS[name]
    groups = [{"name": "table", "match": "*/embeddings", **group}]
    opt = nfopt.Adam(lm.init_params(model, 0), nfopt.CosineDecay(0, LR, steps), groups=groups)
    step = nfopt.make_train_step(model, opt, sparse=None if "Dense" in name else "*/embeddings")
    frozen = "frozen" in group

    @functools.cache
    def run(seed: int, factor: float) -> list[float]:
        overrides = None if frozen else {"table": {"lr_scale": factor}}
        params = lm.init_params(model, seed)
        state = lm.train(step, params, corpus.train, seed, range(steps), overrides)
        return [lm.perplexity(model, state.params, ids) for ids in np.array_split(corpus.valid, 2)]

    best = 1.0 if frozen else min(TABLE_FACTORS, key=lambda factor: run(0, factor)[0])
    return {
        "shared": np.array([run(seed, 1.0)[1] for seed in range(seeds)]),
        "tuned": np.array([run(seed, best)[1] for seed in range(seeds)]),
        "factor": best,
        "megabytes": lm.megabytes(opt.states().get("embed")),
    }


def cell(values: np.ndarray, baseline: np.ndarray, target: float | None) -> str:
    excess = values.mean() / baseline.mean() - 1
    verdict = "" if target is None else f", {target:.0%} {'met' if excess <= target else 'missed'}"
    return f"{values.mean():.2f} ± {values.std():.2f} ({excess:+.1%}{verdict})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--valid", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    corpus = text.load(args.train, args.valid)

    print("| Embedding | Its state, MB | Perplexity, one rate | With its rate tuned | Factor |")
    print("| --- | --- | --- | --- | --- |")
    results = {}
    for name, (_, target) in METHODS.items():
        result = results[name] = measure(name, corpus, args.steps, args.seeds)
        cells = [cell(result[key], results[BASELINE][key], target) for key in ("shared", "tuned")]
        row = [name, f"{result['megabytes']:.2f}", *cells, f"{result['factor']:g}"]
        print(f"| {' | '.join(row)} |", flush=True)
    print(
        f"\nMeans and standard deviations over {args.seeds} seeds, and the excess over lazy Adam. "
        f"{len(corpus.train):,} training words, {corpus.vocabulary:,} rows."
    )
