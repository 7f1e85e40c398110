"""Which older steps go once a new one is safe."""

import os

from nfopt.arrays.trees import Keys
from nfopt.checkpoints import manifest as manifests
from nfopt.checkpoints.faults import DamageError, NewerFormatError
from nfopt.checkpoints.folder import Folder
from nfopt.checkpoints.manifest import Json

_FINITE = [0, 0]  # as a manifest counts the arrays that are not: in the params, and elsewhere


class Pruner:
    """Keeps a model's newest `keep` steps, and these others.

    - The steps that `every` divides.
    - A step with fewer non-finite arrays than all later ones, so that a run can go back to before
      its first NaN, even if it has always had an infinity somewhere.
    - Links, and the checkpoints of any model whose params have other paths or shapes.
    """

    def __init__(self, folder: Folder, keep: int, every: int | None) -> None:
        self._folder, self._keep, self._every = folder, keep, every
        self._spared: set[int] = set()  # for good, so that a save need not look at them again

    def prune(self, newest: Json) -> None:
        """Runs under the folder's lock, after the save of that manifest."""
        model, fewest, count = _model_of(newest), newest["non_finite"], 1
        self._spared = {step for step in self._spared if step < newest["step"]}
        for step in reversed(self._folder.numbers()):
            if step >= newest["step"] or step in self._spared:
                continue
            content = self._read(step)
            if content is None or _model_of(content) != model:
                self._spared.add(step)
                continue
            count, non_finite = count + 1, content["non_finite"]
            is_best = (non_finite or _FINITE) < fewest  # Where they were not counted, it may be.
            fewest = min(fewest, non_finite or fewest)
            if count <= self._keep or is_best:
                continue
            if not (self._every and step % self._every == 0):
                self._folder.remove(step)
            self._spared.add(step)

    def _read(self, step: int) -> Json | None:
        """The manifest of a step that is ours to remove."""
        if self._folder.step_in(step) != step or os.path.islink(self._folder.path / str(step)):
            return None
        try:
            return self._folder.read_manifest(step)
        except DamageError:  # Perhaps a copy that its owner has renamed.
            self._folder.set_aside(step)
        except NewerFormatError:
            pass
        return None


def _model_of(content: Json) -> dict[str | None, dict[Keys, tuple[int, ...]]]:
    states = manifests.states_in(content).items()
    return {
        name: {keys: x.shape for keys, x in manifests.params_in(state).items()}
        for name, state in states
    }
