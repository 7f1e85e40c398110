"""The wrappers as a plain float64 NumPy loop, sharing no code with nfopt.

Params and gradients are flat dicts by path. Each wrapper is a method, named by its config key, that
takes the gradients and `inner`, the rest of the stack.
"""

import collections
import functools

import numpy as np

from tests.support import reference, reference_papers


def global_norm(arrays):
    return np.sqrt(sum(np.sum(np.square(x)) for x in arrays.values()))


def is_finite(grads):
    return all(np.isfinite(grad).all() for grad in grads.values())


class Loop:
    """A training run.

    `config_of(path)` gives a parameter's `opt` and hyperparameters, or `None` if it is frozen.
    `wrappers` maps config keys to hyperparameters, outermost first. There, `by_path` holds the
    values that single parameters have of their own.
    """

    def __init__(self, params, config_of, wrappers):
        self.params, self.config_of, self.wrappers = dict(params), config_of, wrappers
        self.buffers, self.steps = collections.defaultdict(dict), collections.Counter()
        self.count = self.skipped = self.spikes = 0
        self.recent_norms, self.moves, self.norms = [], {}, {}
        self.averages, self.slow = {}, {}
        self.window, self.pending = [], collections.defaultdict(list)

    def step(self, grads, grad_fn=None, weight=1):
        self.grad_fn, self.weight = grad_fn, weight
        stack = self.update
        # SAM acts first wherever it is: the others see the gradient that is stepped with.
        for key, hypers in sorted(self.wrappers.items(), key=lambda x: x[0] != "sam")[::-1]:
            stack = functools.partial(getattr(self, key), inner=stack, **hypers)
        with np.errstate(invalid="ignore"):
            stack(self.trained(grads))

    def eval_params(self):
        return self.params | (self.averages if "ema" in self.wrappers else self.slow)

    def trained(self, grads):
        return {path: g for path, g in grads.items() if g is not None and self.config_of(path)}

    def update(self, grads):
        for path, grad in grads.items():
            hypers = {
                k: x(self.count) if callable(x) else x for k, x in self.config_of(path).items()
            }
            rule = reference_papers.RULES[hypers.pop("opt")]
            self.steps[path] += 1
            before = self.params[path]
            self.params[path] = rule(before, grad, self.buffers[path], self.steps[path], **hypers)
            self.moves[path] = self.params[path] - before
        self.count += 1

    def updated_by(self, inner, grads):
        """Runs `inner`. Returns, for each parameter that it updated, the value that went in."""
        params, steps = dict(self.params), self.steps.copy()
        inner(grads)
        return {path: params[path] for path in self.steps - steps}

    def sam(self, grads, inner, rho, adaptive=False, by_path=None):
        scale = {path: np.abs(self.params[path]) if adaptive else 1 for path in grads}
        norm = global_norm({path: scale[path] * grads[path] for path in grads})
        nearby = dict(self.params)
        for path in grads if norm != 0 else ():
            own_rho = (by_path or {}).get(path, {}).get("rho", rho)
            nearby[path] = nearby[path] + own_rho * scale[path] ** 2 * grads[path] / norm
        second = self.trained(self.grad_fn(nearby))
        inner({path: g if is_finite(grads) else g * np.nan for path, g in second.items()})

    def skip_nonfinite(self, grads, inner):
        if is_finite(grads):
            inner(grads)
        else:
            self.skipped += 1

    def accumulate(self, grads, inner, k):
        self.window.append(self.weight)
        for path in grads if self.weight > 0 else ():
            self.pending[path].append((self.weight, grads[path]))
        if len(self.window) < k:
            return
        means = {path: np.zeros_like(grad) for path, grad in grads.items()}
        for path in grads.keys() & self.pending.keys():
            weights, values = zip(*self.pending.pop(path), strict=True)
            means[path] = np.average(values, axis=0, weights=weights)
        if sum(self.window) > 0:
            inner(means)
        self.window = []

    def skip_spikes(self, grads, inner, window, sigmas):
        """For lone spikes that come once half the window is full."""
        norm, recent = global_norm(grads), self.recent_norms[-window:]
        is_judged = len(recent) >= window / 2
        threshold = np.mean(recent) + sigmas * np.std(recent) if is_judged else np.inf
        self.recent_norms += [min(norm, threshold)] if np.isfinite(norm) else []
        if np.isfinite(norm) and norm <= threshold:
            inner(grads)
        else:
            self.spikes += 1

    def stats(self, grads, inner):
        inner(grads)
        self.norms = {
            "update_norm": global_norm(self.moves),
            "param_norm": global_norm(self.params),
        }

    def clip_norm(self, grads, inner, max_norm):
        norm = global_norm(grads)
        inner({path: g * max_norm / norm if norm > max_norm else g for path, g in grads.items()})

    def ema(self, grads, inner, decay, warmup=False):
        for path, before in self.updated_by(inner, grads).items():
            n = self.steps[path] - 1
            kept = min(decay, (1 + n) / (10 + n)) if warmup else decay
            reference.average(self.averages, path, kept, self.params[path], start=before)

    def lookahead(self, grads, inner, alpha, k, init_slow="start", by_path=None):
        for path, before in self.updated_by(inner, grads).items():
            own = {"alpha": alpha, "k": k} | (by_path or {}).get(path, {})
            if init_slow == "start":
                self.slow.setdefault(path, before)
            if self.steps[path] % own["k"] == 0:
                slow = self.slow.get(path, self.params[path])
                self.slow[path] = slow + own["alpha"] * (self.params[path] - slow)
                self.params[path] = self.slow[path]
