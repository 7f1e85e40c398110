"""Muon, NorMuon and SOAP as float64 NumPy loops, sharing no code with nfopt.

Each `*_step` is a rule as in `reference`. The function of its name runs it at a rate of 0.1.
"""

import numpy as np


def orthogonalized(x):
    """The iteration acts on the singular values alone."""
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    s = s / np.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s) @ vt


def muon_step(p, g, buffers, t, lr, weight_decay=0, nesterov=True, scale=None):
    m = buffers["m"] = 0.95 * buffers.get("m", 0) + g
    scale = max(1, p.shape[1] / p.shape[0]) ** 0.5 if scale is None else scale
    return p * (1 - lr * weight_decay) - lr * scale * orthogonalized(
        g + 0.95 * m if nesterov else m
    )


def normuon_step(p, g, buffers, t, lr, weight_decay=0, beta2=0.95, length=None):
    """Algorithm 1 of the paper, with outputs on axis 1. `length(d)` replaces its step's length."""
    m = buffers["m"] = 0.95 * buffers.get("m", 0) + 0.05 * g
    d = orthogonalized(m)
    v = buffers["v"] = beta2 * buffers.get("v", 0) + (1 - beta2) * np.mean(d * d, axis=0)
    n = d / (np.sqrt(v) + 1e-7)
    size = length(d) if length else 0.2 * np.sqrt(p.size)
    return p - lr * weight_decay * p - lr * size * n / np.linalg.norm(n)


def soap_step(p, g, buffers, t, lr, precondition_frequency=10, sides=(0, 1)):
    """Algorithms 3 and 4 of the paper, with m in the original space. Sides are 0 and 1."""
    beta, t = 0.95, t - 1
    if t == 0:
        gram = [0.05 * g @ g.T, 0.05 * g.T @ g]
        q = [
            np.linalg.eigh(x)[1][:, ::-1] if i in sides else np.eye(len(x))
            for i, x in enumerate(gram)
        ]
        buffers.update(m=0, v=0, q=q, gram=gram)
        return p
    m, v, q, gram = buffers.values()
    m = beta * m + (1 - beta) * g
    v = beta * v + (1 - beta) * (q[0].T @ g @ q[1]) ** 2
    n = q[0].T @ m @ q[1] / (1 - beta**t) / (np.sqrt(v / (1 - beta**t)) + 1e-8)
    p = p * (1 - lr * 0.01) - lr * q[0] @ n @ q[1].T
    gram = [beta * gram[0] + (1 - beta) * g @ g.T, beta * gram[1] + (1 - beta) * g.T @ g]
    for i in sides if t % precondition_frequency == 0 else ():
        order = np.argsort(-np.diag(q[i].T @ gram[i] @ q[i]))
        q[i], v = np.linalg.qr(gram[i] @ q[i][:, order])[0], np.take(v, order, axis=i)
    buffers.update(m=m, v=v, q=q, gram=gram)
    return p


def _run(step, p, grads, **hypers):
    buffers = {}
    for t, g in enumerate(grads, start=1):
        p = step(p, g, buffers, t, lr=0.1, **hypers)
    return p


def muon(p, grads, nesterov, scale):
    return _run(muon_step, p, grads, weight_decay=0.2, nesterov=nesterov, scale=scale)


def normuon(p, grads, length=None):
    return _run(normuon_step, p, grads, weight_decay=0.2, beta2=0.8, length=length)


def soap(p, grads, frequency, sides):
    return _run(soap_step, p, grads, precondition_frequency=frequency, sides=sides)
