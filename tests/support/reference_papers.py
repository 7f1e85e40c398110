"""The rules that `reference` lacks, from their papers and with their default settings."""

import numpy as np

from tests.support import reference
from tests.support.reference import average, norm
from tests.support.reference_matrices import muon_step, normuon_step, soap_step


def lion(p, g, buffers, t, lr, weight_decay=1e-3):
    u = np.sign(0.9 * buffers.get("m", 0) + 0.1 * g)
    average(buffers, "m", 0.99, g)
    return p - lr * (u + weight_decay * p)


def lars(p, g, buffers, t, lr):
    buffers["m"] = 0.9 * buffers.get("m", 0) + lr * 1e-3 * norm(p) / norm(g) * g
    return p - buffers["m"]


def lamb(p, g, buffers, t, lr, weight_decay=0):
    m = average(buffers, "m", 0.9, g) / (1 - 0.9**t)
    v = average(buffers, "v", 0.999, g**2) / (1 - 0.999**t)
    d = m / (np.sqrt(v) + 1e-6) + weight_decay * p
    return p - lr * norm(p) / norm(d) * d


def adafactor(p, g, buffers, t, lr, min_dim_size_to_factor):
    """Algorithm 4, for a matrix."""
    assert min(p.shape) >= min_dim_size_to_factor
    rows = average(buffers, "rows", 1 - t**-0.8, np.sum(g**2, axis=1))
    columns = average(buffers, "columns", 1 - t**-0.8, np.sum(g**2, axis=0))
    u = g / np.sqrt(np.outer(rows, columns) / rows.sum())
    rms_u, rms_p = (norm(x) / np.sqrt(x.size) for x in (u, p))
    return p - lr * max(1e-3, rms_p) * u / max(1, rms_u)


def schedule_free_adamw(p, g, buffers, t, lr):
    """At a constant rate, the average x is the plain mean of the iterates z."""
    moved = p - buffers.get("p", p)  # by Lookahead, which takes x and z along
    v = average(buffers, "v", 0.999, g**2) / (1 - 0.999**t)
    z = buffers.get("z", p) + moved - lr * g / (np.sqrt(v) + 1e-8)
    x = (1 - 1 / t) * (buffers.get("x", p) + moved) + z / t
    buffers.update(z=z, x=x, p=0.9 * x + 0.1 * z)
    return buffers["p"]


def normuon(p, g, buffers, t, lr, nesterov, scale):
    assert (nesterov, scale) == (False, "match_adamw")
    return normuon_step(p, g, buffers, t, lr)


RULES = reference.RULES | {
    "Lion": lion,
    "LARS": lars,
    "LAMB": lamb,
    "Adafactor": adafactor,
    "ScheduleFreeAdamW": schedule_free_adamw,
    "Muon": muon_step,
    "NorMuon": normuon,
    "SOAP": soap_step,
}
