"""LipSDP-Neuron (Fazlyab et al. 2019) by a general solver: the oracle of the tight bound."""

import numpy as np


def lipsdp(kernels, **options):
    """Return the optimum for (in, out) `kernels` with slopes in [0, 1] between them."""
    import cvxpy as cp

    norms = [np.linalg.norm(kernel.astype(float), 2) for kernel in kernels]
    *hidden, last = (kernel / norm for kernel, norm in zip(kernels, norms, strict=True))
    widths = [len(kernel) for kernel in kernels]
    squared = cp.Variable(nonneg=True)
    blocks = [[np.zeros((rows, columns)) for columns in widths] for rows in widths]
    blocks[0][0] = squared * np.eye(widths[0])
    for i, kernel in enumerate(hidden, 1):
        multipliers = cp.diag(cp.Variable(widths[i], nonneg=True))
        blocks[i][i] = multipliers
        blocks[i - 1][i] = -kernel @ multipliers / 2
        blocks[i][i - 1] = blocks[i - 1][i].T
    blocks[-1][-1] = blocks[-1][-1] - last @ last.T
    cp.Problem(cp.Minimize(squared), [cp.bmat(blocks) >> 0]).solve(
        **options or {"solver": "CLARABEL"}
    )
    return float(np.sqrt(squared.value) * np.prod(norms))
