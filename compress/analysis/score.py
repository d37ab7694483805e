"""The default score: how far a network's outputs are from the original's. It needs no labels."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ndspark.compress.analysis import likeness
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Network, Tensors
from ndspark.compress.graph.partial import PartialSession
from ndspark.compress.graph.patches import unpadded_positions
from ndspark.ml.graph.model.binding import Port
from ndspark.spark_ext.errors import UserError

SCORES = ("auto", "kl", "squared")

_TEMPERATURE = 2.0  # softens confident rows, so that every row says something
_SELECTS = {"NonMaxSuppression", "NonZero", "TopK", "Compress", "Unique"}


@dataclass(frozen=True)
class ScoredTensor:
    """A scored tensor: logits with classes on `axis`, or else values of typical size `scale`."""

    tensor: str
    axis: int | None
    scale: float = 1.0
    by_row: bool = False  # it has no axis of tokens, though one of its sizes may equal theirs

    def _real(self, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        rows = np.asarray(mask.reshape(len(mask), -1).any(axis=1))
        return unpadded_positions(values.shape[:-1], rows if self.by_row else mask)

    def rows(self, tensors: Tensors, mask: np.ndarray) -> np.ndarray:
        """Return `(positions, classes or features)`, padding left out."""
        values = self._last(tensors[self.tensor])
        return values[self._real(values, mask)].astype(np.float64)

    def _last(self, tensor: np.ndarray) -> np.ndarray:
        return tensor[..., None] if self.axis is None else np.moveaxis(tensor, self.axis, -1)

    def divergence(self, original: np.ndarray, found: np.ndarray) -> float:
        if self.axis is None:  # a masked logit is infinite in both
            gap = np.subtract(original, found, where=original != found, out=np.zeros_like(found))
            return float(np.mean(gap**2)) / self.scale**2 if gap.size else 0.0
        return float(likeness.divergence(original, found, _TEMPERATURE).mean())

    def probe(self, tensors: Tensors, mask: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Draw a gradient whose covariance is the curvature of the divergence."""
        values = self._last(tensors[self.tensor]).astype(np.float32)
        noise = random.choice(np.array([-1, 1], np.float32), values.shape)
        real = self._real(values, mask)[..., None]
        each = np.float32(max(real.sum() / len(mask), 1) ** -0.5)
        if self.axis is None:
            return (noise * real * each * np.float32(2**0.5 / self.scale))[..., 0]
        chances = np.exp(likeness.log_chances(values, _TEMPERATURE)).astype(np.float32)
        noise *= np.sqrt(chances)
        noise -= chances * noise.sum(axis=-1, keepdims=True)
        return np.moveaxis(noise * real * each, -1, self.axis)


def divergence(
    terms: Sequence[ScoredTensor], original: Tensors, found: Tensors, mask: np.ndarray
) -> float:
    """Return the mean over one batch. An output that is no longer finite scores very badly."""
    with np.errstate(invalid="ignore", over="ignore"):
        total = sum(t.divergence(t.rows(original, mask), t.rows(found, mask)) for t in terms)
    return min(max(total, 0.0), 1e12) if np.isfinite(total) else 1e12


def selected(network: Network, moving: Collection[str]) -> set[str]:
    """Return the tensors whose entries are chosen or ordered by the values of those that move."""
    nodes = [
        n for n in network.nodes if n.op_type in _SELECTS and any(s in moving for s in n.input)
    ]
    return network.downstream(name for node in nodes for name in node.output)


def choose_terms(
    network: Network, layers: Sequence[Layer], feeds: Tensors, mask: np.ndarray, score: str
) -> list[ScoredTensor]:
    """Decide what to compare, from one batch.

    An output that is no float, or whose rows are selected by value, gives way to what it is made
    from. With `auto`, the input of a final softmax and an output named like logits are logits.
    """
    moving = network.downstream(use.result for layer in layers for use in layer.uses)
    unsteady = selected(network, moving)
    pending: list[tuple[str, int | None]] = [(n, None) for n in network.main_outputs if n in moving]
    terms: dict[str, ScoredTensor] = {}
    seen: set[str] = set()
    ports = map(Port.of, network.interface.output)
    ragged = {p.name for p in ports if not all(isinstance(n, int) for n in (p.shape or ())[1:])}
    while pending:
        values = PartialSession(network, [name for name, _ in pending])(feeds)
        later: list[tuple[str, int | None]] = []
        for name, axis in pending:
            node, value = network.producers[name], values[name]
            usable = isinstance(value, np.ndarray) and value.dtype.kind == "f"
            copy = node.op_type in ("Identity", "Cast")
            if node.op_type in ("Softmax", "LogSoftmax", "ArgMax") and score != "squared":
                default = 0 if node.op_type == "ArgMax" else -1 if network.opset >= 13 else 1
                later.append((node.input[0], node.attributes.get("axis", default)))
            elif axis is None and (parts := _parts(network, name, moving)):
                later += [(part, None) for part in parts]
            elif not usable or name in unsteady or (copy and axis is None):
                named = -1 if copy and usable and _named_logits(name, score) else None
                later += [(source, named) for source in node.reads if source in moving]
            else:
                by_row = value.ndim <= 2 and name not in ragged
                terms[name] = _term(ScoredTensor(name, axis, by_row=by_row), value, mask, score)
        pending = [(name, axis) for name, axis in dict(later).items() if name not in seen]
        seen.update(name for name, _ in pending)
    if layers and not terms:
        raise UserError("no floating-point output depends on the model's layers. Give eval_func.")
    return list(terms.values())


def _parts(network: Network, name: str, moving: set[str]) -> list[str]:
    """Return what an output is joined from. Boxes in pixels would drown the chances beside them."""
    node = network.producers[name]
    while node.op_type in ("Reshape", "Transpose") and node.input[0] in network.producers:
        node = network.producers[node.input[0]]
    joined = node.op_type == "Concat" and "logit" not in name.lower()
    return [part for part in node.input if part in moving] if joined else []


def _named_logits(name: str, score: str) -> bool:
    return score == "kl" or (score == "auto" and "logit" in name.lower())


def _term(term: ScoredTensor, value: np.ndarray, mask: np.ndarray, score: str) -> ScoredTensor:
    name, axis = term.tensor, term.axis
    if np.isnan(value).any():
        raise UserError(f"the original model gives NaN in {name!r} on these rows.")
    if axis is None and _named_logits(name, score):
        axis = 1 if value.ndim > 3 else -1
    by_token = value.shape == mask.shape and not term.by_row
    if axis is not None and value.ndim > 1 and value.shape[axis] > 1 and not by_token:
        return replace(term, axis=axis)
    term = replace(term, axis=None)
    rows = term.rows({name: value}, mask)
    rows = rows[np.isfinite(rows)]
    return replace(term, scale=float(rows.std() or np.abs(rows).max() or 1) if rows.size else 1.0)
