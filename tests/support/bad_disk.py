"""Saves to a full disk and to an unwritable folder, and prints what happened as JSON.

It changes the limits and the user of its process, so it needs one of its own.
"""

import contextlib
import json
import os
import resource
import tempfile
import threading
from pathlib import Path

import numpy as np

import nfopt
from tests.support.checkpoint_states import bits, state_at

NOBODY = 65534
PARAMS = {"w": np.zeros(20_000, np.float32)}
OPT = nfopt.SGD(PARAMS, lr=0.1)


@contextlib.contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def read_only(folder):
    user = os.geteuid()
    folder.chmod(0o555)
    os.seteuid(user or NOBODY)  # Modes do not stop root.
    try:
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o755)


FAULTS = {
    "full": lambda folder: room_for(0),
    "fills_up": lambda folder: room_for(20_000),  # enough for all but the data
    "unwritable": read_only,
}


def attempt(folder, fault, background):
    first, second = (state_at(step, OPT, PARAMS) for step in (1, 2))
    with nfopt.Checkpoints(folder, OPT, keep=1) as checkpoints:
        checkpoints.save(first)
        message = None
        with FAULTS[fault](folder):
            try:
                checkpoints.save(second, background=background)
                if background:
                    checkpoints.wait()
            except nfopt.NfoptError as error:
                message = str(error)
        kept = bits(nfopt.Checkpoints(folder, OPT).restore(first)) == bits(first)
        checkpoints.save(second, background=background)
        saved_later = bits(checkpoints.restore(first)) == bits(second)
    return {"message": message, "kept": kept, "later": saved_later, "left": os.listdir(folder)}


def save_after_a_failure(folder):
    """Nobody waits for the background save that fails."""
    first, second = (state_at(step, OPT, PARAMS) for step in (1, 2))
    checkpoints, message = nfopt.Checkpoints(folder, OPT, keep=1), None
    checkpoints.save(first._replace(step=0))
    with room_for(20_000):
        checkpoints.save(first, background=True)
        for thread in threading.enumerate():
            if thread.name == "nfopt-save":
                thread.join()
    kept = checkpoints.steps() == [0]
    try:
        checkpoints.save(second, background=True)
    except nfopt.NfoptError as error:
        message = str(error)
    saved_later = bits(nfopt.Checkpoints(folder).restore(first)) == bits(second)
    return {"message": message, "kept": kept, "later": saved_later, "left": os.listdir(folder)}


def main():
    for fault in FAULTS:
        for background in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                result = attempt(Path(folder), fault, background)
            print(json.dumps({"fault": fault, "folder": folder, **result}))
    with tempfile.TemporaryDirectory() as folder:
        result = save_after_a_failure(Path(folder))
    print(json.dumps({"fault": "unawaited", "folder": folder, **result}))


if __name__ == "__main__":
    main()
