"""Bayesian linear regression in which every input's weight has a variance of its own.

All inputs share a base variance, and a few have more. In the eigenvectors of the samples' Gram
matrix the base is diagonal, so a change of variances costs only as much as those few inputs.
"""

from functools import cached_property

import numpy as np
from scipy import linalg

from kpnn2_pyg.analysis.inputs import Floats
from kpnn2_pyg.registry import Indices

# Smaller eigenvalues, as a share of the largest, are float32's rounding.
_NEGLIGIBLE = 1e-6


class Spectrum:
    """``x`` ``[samples, inputs]`` and ``y`` ``[samples, targets]``, centred and rotated.

    ``spare`` counts the directions in which no input varies; ``rest`` is ``y`` in those.
    """

    def __init__(self, x: np.ndarray, y: Floats) -> None:
        self.centre = x.mean(axis=0)
        self.x = x = x - self.centre
        self.y = y = y - y.mean(axis=0)
        is_wide = len(x) <= x.shape[1]
        values, vectors = linalg.eigh(x @ x.T if is_wide else x.T @ x, driver="evd")
        kept = values > _NEGLIGIBLE * values[-1]
        values, vectors = values[kept], vectors[:, kept]
        basis = vectors if is_wide else x @ (vectors / np.sqrt(values))
        self.inputs = x.T @ basis if is_wide else vectors * np.sqrt(values)
        self.values, self.basis = values.astype(float), basis.astype(float)
        self.targets = self.basis.T @ y
        self.spare = max(len(x) - 1 - len(values), 0)
        self.rest = (y - self.basis @ self.targets) * (self.spare > 0)

    @cached_property
    def squares(self) -> np.ndarray:
        return self.inputs**2


class Posterior:
    """The fit for a ``noise`` variance, a ``base`` variance, and ``extra`` for ``chosen`` inputs.

    With C the covariance of the outcome, an input x has the *quality* x'C⁻¹y and the *sparsity*
    x'C⁻¹x (Tipping and Faul 2003). These two say what more variance for it would gain.
    """

    def __init__(
        self, spectrum: Spectrum, noise: float, base: float, chosen: Indices, extra: Floats
    ) -> None:
        self.spectrum, self.noise, self.base = spectrum, noise, base
        self.chosen, self.extra = chosen, extra
        self.diagonal = 1 / (noise + base * spectrum.values)
        scaled = spectrum.inputs[chosen] * np.sqrt(extra)[:, None]
        weighted = scaled * self.diagonal
        factor = np.linalg.cholesky(np.eye(len(chosen)) + weighted @ scaled.T)
        # The inverse of C is the diagonal less this matrix's own product.
        self.low_rank = np.linalg.inv(factor) @ weighted
        self.dual = self.solve(spectrum.targets)

    def solve(self, rotated: Floats) -> Floats:
        """C⁻¹ times columns in the rotated space."""
        return self.diagonal[:, None] * rotated - self.low_rank.T @ (self.low_rank @ rotated)

    def inverse_diagonal(self) -> Floats:
        return self.diagonal - np.square(self.low_rank).sum(axis=0)

    def quality(self) -> Floats:
        return (self.spectrum.inputs @ self.dual.astype(np.float32)).astype(float)

    def sparsity(self) -> Floats:
        whole = self.spectrum.squares @ self.diagonal.astype(np.float32)
        explained = np.square(self.spectrum.inputs @ self.low_rank.T.astype(np.float32))
        return np.maximum(whole - explained.sum(axis=1), 1e-4 * whole + 1e-20).astype(float)

    def variances(self) -> Floats:
        variances = np.full(len(self.spectrum.inputs), self.base)
        variances[self.chosen] += self.extra
        return variances

    def weights(self) -> Floats:
        """``[inputs, targets]``: the posterior mean."""
        return self.variances()[:, None] * self.quality()

    def left_out(self) -> Floats:
        """``[samples, targets]``: each sample's estimate from the others, at these variances."""
        return self.spectrum.y - self._left_out_errors

    def left_out_part(self, shares: Floats) -> Floats:
        """The part of `left_out` that is due to these shares of the inputs' weights."""
        spectrum, some = self.spectrum, np.flatnonzero(shares)
        x = spectrum.x[:, some] * shares[some]
        pull = spectrum.basis @ self.solve(spectrum.inputs[some].T.astype(float))
        own = (x * pull) @ self.variances()[some]
        return x @ self.weights()[some] - own[:, None] * self._left_out_errors

    @cached_property
    def _left_out_errors(self) -> Floats:
        spectrum, basis = self.spectrum, self.spectrum.basis
        squares = basis**2
        precision = squares @ self.diagonal - np.square(basis @ self.low_rank.T).sum(axis=1)
        if spectrum.spare:
            precision += (1 - 1 / len(basis) - squares.sum(axis=1)).clip(min=0) / self.noise
        return (basis @ self.dual + spectrum.rest / self.noise) / precision.clip(min=1e-9)[:, None]
