"""Times nfopt beside its peers on this machine, and prints one table.

uv run --with torch benchmarks/timed.py updates --rows sgd agc --models resnet50
uv run benchmarks/timed.py train_steps
"""

from common.report import run_one_of

if __name__ == "__main__":
    names = ["updates", "train_steps", "in_backward", "overheads", "sparse", "checkpoints"]
    run_one_of(__doc__, "times", names)
