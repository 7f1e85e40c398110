"""Trains models, and prints how well each optimizer does. Most of these take hours.

uv run benchmarks/trained.py convergence --help
"""

from common.report import run_one_of

STUDIES = [
    *("convergence", "transfer", "spikes", "sketch_quality", "sam_label_noise", "published"),
    *("finetune", "devices", "kill_and_resume"),
]

if __name__ == "__main__":
    run_one_of(__doc__, "training", STUDIES)
