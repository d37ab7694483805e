"""Whiten the inputs of a layer, one axis of its patches at a time.

If a weight changes by `D`, the output's squared error is `trace(D C D')`, where `C` is the patches'
covariance. With the Cholesky factor `L` of `C = L L'`, that is the plain squared norm of `D L`.

But a general `L` mixes channels with kernel positions, so the factors of `weight @ L` could not be
turned back into convolutions. A Kronecker product of one matrix for the channels and one for each
kernel axis has no such fault, and `C` is nearly of that form. So only that part is divided out. The
covariance that remains is near the identity, which lets an iterative fit converge quickly.
"""

import math
from collections.abc import Sequence

import numpy as np
import scipy.linalg

_ASSUMED_CORRELATION = 0.6  # of neighbouring pixels, where there are no rows to measure it on


class PatchWhitening:
    """A Cholesky factor for each axis of a patch, in each group.

    `patch_shape` is the kernel's sizes followed by the number of input channels. `covariance` is
    `(groups, patch, patch)`, or None if there are no rows.

    Attributes:
        remaining_covariance: The covariance of the whitened patches, or None for the identity.
    """

    def __init__(
        self, groups: int, patch_shape: Sequence[int], covariance: np.ndarray | None
    ) -> None:
        self.channel_axis = len(patch_shape) - 1
        self._patch_shape = patch_shape
        self._roots: dict[int, np.ndarray] = {}  # by axis, each (groups, size, size)
        self._inverse_roots: dict[int, np.ndarray] = {}
        self.remaining_covariance = None
        if covariance is None:
            self._assume_smooth_images(groups)
        else:
            self.remaining_covariance = self._divide_out_axes(covariance)

    def whiten(self, weight: np.ndarray) -> np.ndarray:
        """Return a weight of `(groups, outputs, patch)` as it applies to whitened patches."""
        return self._multiply_axes(weight, self._roots, range(len(self._patch_shape)), 1)

    def unwhiten(
        self, factor: np.ndarray, axes: Sequence[int], trailing_size: int = 1
    ) -> np.ndarray:
        """Undo the whitening of those axes of the patch that one factor covers.

        The factor's values end with these `axes`, and then one more axis of `trailing_size`.
        """
        return self._multiply_axes(factor, self._inverse_roots, axes, trailing_size)

    def _assume_smooth_images(self, groups: int) -> None:
        """Let correlation decay with distance along each kernel axis. Channels are independent."""
        for axis, size in enumerate(self._patch_shape[:-1]):
            distances = np.abs(np.subtract.outer(range(size), range(size)))
            correlation = (_ASSUMED_CORRELATION**distances).astype(np.float32)
            self._add_root(axis, np.tile(correlation, (groups, 1, 1)))

    def _divide_out_axes(self, covariance: np.ndarray) -> np.ndarray | None:
        """Whiten each axis in turn, the channels first. Return the covariance that remains."""
        groups, patch_size, _ = covariance.shape
        for axis in reversed(range(len(self._patch_shape))):
            size = self._patch_shape[axis]
            before = math.prod(self._patch_shape[:axis])
            after = math.prod(self._patch_shape[axis + 1 :])
            # The covariance along this axis is averaged over the positions on all the other axes.
            by_axes = covariance.reshape(groups, before, size, after, before, size, after)
            self._add_root(axis, np.einsum("gaibajb->gij", by_axes) / np.float32(before * after))
            if size == patch_size:  # This axis is the whole patch, so it is now exactly white.
                return None
            inverse = self._inverse_roots[axis].mT
            covariance = _multiply_axis(covariance, inverse, after)  # its columns
            covariance = _multiply_axis(covariance, inverse, after * patch_size)  # its rows
        return covariance

    def _add_root(self, axis: int, covariance: np.ndarray) -> None:
        roots = np.linalg.cholesky(covariance)
        inverses = [scipy.linalg.lapack.strtri(root, lower=True)[0] for root in roots]
        self._roots[axis] = roots
        self._inverse_roots[axis] = np.stack(inverses)

    def _multiply_axes(
        self,
        array: np.ndarray,
        matrices: dict[int, np.ndarray],
        axes: Sequence[int],
        trailing_size: int,
    ) -> np.ndarray:
        for axis in reversed(axes):
            if axis in matrices:
                array = _multiply_axis(array, matrices[axis], trailing_size)
            trailing_size *= self._patch_shape[axis]
        return array


def _multiply_axis(array: np.ndarray, matrix: np.ndarray, trailing_size: int) -> np.ndarray:
    """View an array as `(groups, any, size, trailing_size)`, and multiply it along `size`.

    `matrix` is `(groups, size, size)`, and multiplies from the right. The array keeps its shape.
    """
    groups, size, _ = matrix.shape
    if trailing_size == 1:
        product = array.reshape(groups, -1, size) @ matrix
    else:
        product = matrix.mT[:, None] @ array.reshape(groups, -1, size, trailing_size)
    return product.reshape(array.shape)
