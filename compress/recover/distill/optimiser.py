"""The SOAP optimiser (Vyas et al., 2024), which is Adam in the eigenbasis of the gradients.

Adam divides each entry of the gradient by its own running root mean square. That evens out entries
of different sizes, but does nothing about entries that are correlated. In low-rank factors and
refitted layers they are strongly correlated, so Adam needs many rows to train those.

SOAP treats a tensor as a matrix. For its gradients `G`, it keeps running sums of `G Gᵀ` and `Gᵀ G`,
which are the covariances between rows and between columns. With their eigenvectors `L` and `R`, the
entries of `Lᵀ G R` are nearly uncorrelated. Adam runs on that rotated gradient, and its update is
rotated back. Eigenvectors are costly, so they are computed again only from time to time.

A large convolution's matrix has too many columns for that. Its taps and its input channels are then
two axes, and each has a covariance and a rotation of its own.

Here the learning rate is relative: a step is about that share of the root mean square that the
tensor had at the start. One rate therefore suits float weights, int8 weights and biases alike.
"""

import torch
from torch import Tensor

# These are Adam's decay rates, for the mean of the gradients and for the mean of their squares.
_BETA1, _BETA2 = 0.9, 0.99
_EPSILON = 1e-12

_COVARIANCE_DECAY = 0.95
_MAX_ROTATED_SIZE = 1024  # A longer axis is not rotated, as its eigenvectors would take too long.

# The covariances take in every gradient of the first steps, and then only every few.
_EARLY_COVARIANCE_STEPS, _COVARIANCE_INTERVAL = 16, 4

# The eigenvectors are computed at these early steps, and then at regular intervals.
_EARLY_BASIS_STEPS, _BASIS_INTERVAL = (4, 16, 48), 100

_SCALE_OF_ZEROS = 0.01  # It is the scale of a tensor that starts as all zeros, as a bias may.


class SoapOptimiser:
    """Updates one tensor in place, as a matrix whose rows are the tensor's first axis."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._step = 0
        root_mean_square = float(tensor.detach().square().mean().sqrt())
        self._scale = _SCALE_OF_ZEROS if root_mean_square == 0 else root_mean_square

        matrix = _with_rotated_axes(tensor.detach())
        # Adam's two running means are held in the rotated basis.
        self._first_moment = torch.zeros_like(matrix)
        self._second_moment = torch.zeros_like(matrix)

        # These two are keyed by the axis of the matrix. A vector has neither, and gets plain Adam.
        self._covariances: dict[int, Tensor] = {}
        self._bases: dict[int, Tensor] = {}  # The columns of each are the eigenvectors.
        if min(matrix.shape) > 1:
            for axis, size in enumerate(matrix.shape):
                if size <= _MAX_ROTATED_SIZE:
                    self._covariances[axis] = matrix.new_zeros(size, size)

    @torch.no_grad()
    def step(self, gradient: Tensor, learning_rate: float) -> None:
        """Update the tensor with one gradient."""
        self._step += 1
        step = self._step
        # This is the gradient with respect to the tensor in units of its own scale.
        gradient = _with_rotated_axes(gradient) * self._scale
        if step < _EARLY_COVARIANCE_STEPS or step % _COVARIANCE_INTERVAL == 0:
            self._update_covariances(gradient)
        if step in _EARLY_BASIS_STEPS or step % _BASIS_INTERVAL == 0:
            self._update_bases()

        rotated = self._rotate(gradient)
        self._first_moment.lerp_(rotated, 1 - _BETA1)
        self._second_moment.mul_(_BETA2).addcmul_(rotated, rotated, value=1 - _BETA2)
        update = self._rotate_back(self._first_moment / self._second_moment.sqrt().add_(_EPSILON))

        # The two powers are Adam's correction for running means that started at zero.
        step_scale = self._scale * (1 - _BETA2**step) ** 0.5 / (1 - _BETA1**step)
        target = _in_rotated_order(self._tensor)
        target.sub_(update.reshape(target.shape), alpha=learning_rate * step_scale)

    def _update_covariances(self, gradient: Tensor) -> None:
        for axis, covariance in self._covariances.items():
            vectors = gradient.movedim(axis, 0).flatten(1)
            covariance.addmm_(vectors, vectors.T, beta=_COVARIANCE_DECAY)

    def _update_bases(self) -> None:
        """Compute the eigenvectors again, and carry Adam's running means over to the new basis."""
        for axis, covariance in self._covariances.items():
            if not covariance.trace().isfinite():  # A learning rate that was tried has diverged.
                continue
            # Scaling and damping keep the decomposition stable if the gradients are tiny or zero.
            normalised = covariance / (covariance.trace() + 1e-30)
            normalised.diagonal().add_(1e-8)
            basis = torch.linalg.eigh(normalised).eigenvectors
            old_to_new = self._bases[axis].T @ basis if axis in self._bases else basis
            self._bases[axis] = basis
            self._first_moment = _change_basis(self._first_moment, axis, old_to_new)
            # The variances of uncorrelated entries combine with squared coefficients.
            self._second_moment = _change_basis(self._second_moment, axis, old_to_new**2)

    def _rotate(self, matrix: Tensor) -> Tensor:
        for axis, basis in self._bases.items():
            matrix = _change_basis(matrix, axis, basis)
        return matrix

    def _rotate_back(self, matrix: Tensor) -> Tensor:
        for axis, basis in self._bases.items():
            matrix = _change_basis(matrix, axis, basis.T)
        return matrix


def _in_rotated_order(tensor: Tensor) -> Tensor:
    """View a kernel with its input channels last, which is how `TorchModule` holds it in memory."""
    return tensor.movedim(1, -1) if tensor.ndim > 2 else tensor


def _with_rotated_axes(tensor: Tensor) -> Tensor:
    """Return a tensor as a matrix, or a large kernel as `(outputs, taps, inputs)`."""
    matrix = _in_rotated_order(tensor).reshape(len(tensor), -1)
    if tensor.ndim > 2 and matrix.shape[1] > max(_MAX_ROTATED_SIZE, tensor.shape[1]):
        return matrix.unflatten(1, (-1, tensor.shape[1]))
    return matrix


def _change_basis(matrix: Tensor, axis: int, basis: Tensor) -> Tensor:
    """Express one of two or three axes in terms of the columns of `basis`."""
    if axis == 0:
        return (basis.T @ matrix.flatten(1)).view(matrix.shape)
    return matrix @ basis if axis == matrix.ndim - 1 else basis.T @ matrix
