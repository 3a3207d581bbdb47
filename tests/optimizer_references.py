"""Shampoo, SOAP and Muon in float64 NumPy, a block at a time, as their papers give them."""

import itertools

import numpy as np

B1, B2, EPS = 0.9, 0.95, 1e-8


def inverse_root(matrix, power, ridge):
    values, vectors = np.linalg.eigh(matrix + ridge * np.linalg.norm(matrix) * np.eye(len(matrix)))
    return vectors @ np.diag(values ** (-1 / power)) @ vectors.T


def adam(gradients):
    m = v = 0
    for t, g in enumerate(gradients, 1):
        m, v = B1 * m + (1 - B1) * g, B2 * v + (1 - B2) * g**2
        yield m / (1 - B1**t) / (np.sqrt(v / (1 - B2**t)) + EPS)


def shampoo(gradients, refreshes, ridge, power=None):
    """Gupta et al., Algorithm 2, for a tensor of any order, with averages and grafting as in Shi et al. (2023)."""
    order, m = gradients[0].ndim, 0
    grams = [0] * order
    for t, (g, graft) in enumerate(zip(gradients, adam(gradients), strict=True), 1):
        flat = [np.moveaxis(g, axis, 0).reshape(g.shape[axis], -1) for axis in range(order)]
        grams = [B2 * gram + (1 - B2) * rows @ rows.T for gram, rows in zip(grams, flat, strict=True)]
        if t in refreshes:
            roots = [inverse_root(gram, power or order, ridge) for gram in grams]
        step = m = B1 * m + (1 - B1) * g
        for root in roots:
            step = np.tensordot(step, root, (0, 0))
        yield step * np.linalg.norm(graft) / np.linalg.norm(step)


def soap(gradients, refreshes):
    """Vyas et al., Algorithms 3 and 4, with the momentum in the original basis."""
    first, *rest = gradients
    grams = [(1 - B2) * first @ first.T, (1 - B2) * first.T @ first]
    bases = [np.linalg.eigh(gram)[1] for gram in grams]
    m, v = np.zeros((2, *first.shape))
    yield m
    for t, g in enumerate(rest, 1):
        left, right = bases
        m, v = B1 * m + (1 - B1) * g, B2 * v + (1 - B2) * (left.T @ g @ right) ** 2
        yield left @ (left.T @ m @ right / (1 - B1**t) / (np.sqrt(v / (1 - B2**t)) + EPS)) @ right.T
        grams = [B2 * grams[0] + (1 - B2) * g @ g.T, B2 * grams[1] + (1 - B2) * g.T @ g]
        for axis in (0, 1) if t + 1 in refreshes else ():
            order = np.argsort(-np.diag(bases[axis].T @ grams[axis] @ bases[axis]))
            bases[axis], v = np.linalg.qr(grams[axis] @ bases[axis][:, order])[0], v.take(order, axis)


def muon(gradients):
    """Five Newton-Schulz steps are a polynomial in the singular values, which an SVD applies directly."""
    m = 0
    for t, g in enumerate(gradients, 1):
        m = B1 * m + (1 - B1) * g
        ahead = B1 * m / (1 - B1 ** (t + 1)) + (1 - B1) * g / (1 - B1**t)
        u, s, vt = np.linalg.svd(ahead / np.linalg.norm(ahead), full_matrices=False)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        yield 0.2 * np.sqrt(max(g.shape)) * u * s @ vt


def by_blocks(method, gradients, size):
    steps = np.empty_like(gradients)
    for corner in itertools.product(*(range(0, length, size) for length in gradients.shape[1:])):
        block = (slice(None), *(slice(start, start + size) for start in corner))
        steps[block] = list(method(gradients[block]))
    return steps
