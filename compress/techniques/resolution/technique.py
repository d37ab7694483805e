"""The technique "resolution": which sizes it measures, what it offers, and how one is applied."""

import functools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ndspark.compress.analysis.offers import SensitivityCurve
from ndspark.compress.graph.editor import apply_edits
from ndspark.compress.graph.footprint import Candidate, FewerPositions, Overhead, Site, Skipped
from ndspark.compress.graph.network import Network
from ndspark.compress.graph.prepare import flatten
from ndspark.compress.graph.probing import Shape
from ndspark.compress.techniques.base import Fitting, Option, Pick, WorkingModel
from ndspark.compress.techniques.positions import Measuring, PositionTechnique
from ndspark.compress.techniques.resolution import nodes, sizes
from ndspark.compress.techniques.resolution.maps import FixedSizeError
from ndspark.compress.techniques.resolution.refitting import Refitter
from ndspark.compress.techniques.resolution.sizes import Size
from ndspark.compress.techniques.resolution.trunk import OPSET, Trunk, find_trunk, first_convolution
from ndspark.ml.graph.model.binding import Port
from ndspark.spark_ext.errors import UserError

# The sizes whose sides are nearest to these shares are run. The others' losses are interpolated.
_MEASURED_SHARES = (0.86, 0.71, 0.57, 0.43, 0.29)
_CROPPED_SHARES = (0.71, 0.57)  # These are run with a tighter crop as well.
_SCORING_MACS = 2.5e11  # what one pass over the rows that score a size may cost
_RESIZE_COST = 12  # A pixel of the picture takes as long to resize as this many sums of an Add.
# Training makes up for more of a small picture's loss than of a cut's, since no weight is gone.
# That advantage grows with the root of the rows that are trained on, up to a limit.
_DISTILLING_ROWS, _LEAST_DISTILLED_SHARE = 500, 0.15


class Resolution(PositionTechnique):
    """Shrinks the picture. It has one site, and a candidate is `(new size, size of the crop)`."""

    name = "resolution"

    _refitter: Refitter | None = None  # A search fits several plans, which share it.

    def before_finding_layers(self, network: Network) -> Network:
        """Raise the opset of what may be a convolutional classifier or embedder."""
        shapes = [Port.of(value).shape or () for value in network.interface.output]
        may_be_pooled = all(length == 1 for shape in shapes for length in shape[2:])
        if network.opset < OPSET and may_be_pooled and first_convolution(network):
            with suppress(UserError):  # `sites` then gives the opset as its reason.
                upgraded = flatten(network.to_linked_model().model, OPSET)
                return Network(upgraded.model, network.interface, network.origins)
        return network

    def sites(self, working: WorkingModel) -> tuple[list[Site], list[Skipped]]:
        try:
            trunk = find_trunk(working)
        except FixedSizeError as error:
            return [], [Skipped(working.network.input_ports[0].name, "picture size", str(error))]
        return [Site(self.name, trunk.picture.name, (), detail=trunk)], []

    def measure(self, sites: Sequence[Site], measuring: Measuring) -> list[SensitivityCurve]:
        """Refit some sizes on the first rows, and score them on the last."""
        trunk: Trunk = sites[0].detail
        candidates = [(size, trunk.size) for size in _nearest_sizes(trunk, _MEASURED_SHARES)]
        if not trunk.is_free:
            cropped = [_cropped(trunk, size) for size in _nearest_sizes(trunk, _CROPPED_SHARES)]
            candidates = list(dict.fromkeys(candidates + cropped))
        available = measuring.fitting.workspace.rows.count
        fit_rows = min(_scoring_rows(trunk) // 2, available // 2)
        edits = Refitter(trunk, fit_rows).edits(candidates, measuring.fitting)
        losses = measuring.losses(edits, min(_scoring_rows(trunk), available - fit_rows))
        measured: dict[Candidate, float] = dict(zip(candidates, losses, strict=True))
        return [SensitivityCurve(_all_losses(trunk, measured), measured, {})]

    def smallest(self, site: Site) -> list[Candidate]:
        return [(min(site.detail.maps), site.detail.size)]

    def options(self, site: Site, curve: SensitivityCurve, working: WorkingModel) -> list[Option]:
        """Offer each size with its better crop, or with no crop if it will be trained.

        Training can teach the network that objects look smaller, but not what was cut off.
        """
        share = max((1 + self.asked.distill / _DISTILLING_ROWS) ** -0.5, _LEAST_DISTILLED_SHARE)
        best: dict[Size, Option] = {}
        for (size, crop), loss in curve.losses.items():
            if self.asked.distill:
                if crop == site.detail.size:
                    best[size] = Option((size, crop), loss * share)
            elif size not in best or loss < best[size].loss:
                best[size] = Option((size, crop), loss)
        return [Option(None, 0.0), *best.values()]

    def positions(
        self, site: Site, candidate: Candidate, shapes: Mapping[str, Shape]
    ) -> FewerPositions:
        trunk: Trunk = site.detail
        size, crop = candidate
        shares = {
            name: math.prod(new / trunk.probes[0][name][axis] for axis, new in lengths.items())
            for name, lengths in trunk.maps[size].lengths.items()
        }
        picture = trunk.picture.name
        del shares[picture]
        resized = math.prod(shapes[picture]) * math.prod(crop) / math.prod(trunk.size)
        return FewerPositions(shares, Overhead(picture, values=_RESIZE_COST * resized))

    def describe(self, site: Site, candidate: Candidate) -> dict[str, Any]:
        size, crop = candidate
        choice = "{}×{} pixels, from {}×{}".format(*size, *site.detail.size)
        if crop != site.detail.size:
            choice += " cropped to {}×{}".format(*crop)
        return {"choice": choice}

    def before_cuts(
        self, network: Network, picks: Sequence[Pick], fitting: Fitting | None
    ) -> Network:
        trunk: Trunk = picks[0].site.detail
        candidate = picks[0].candidate
        if fitting is None:
            return apply_edits(network, functools.partial(nodes.shrink_picture, trunk, *candidate))
        rows = min(2 * _scoring_rows(trunk), fitting.workspace.rows.count)
        self._refitter = self._refitter or Refitter(trunk, rows)
        return apply_edits(network, *self._refitter.edits([candidate], fitting))


def _scoring_rows(trunk: Trunk) -> int:
    return int(np.clip(_SCORING_MACS / max(trunk.macs, 1), 64, 512))


def _side_share(trunk: Trunk, size: Size) -> float:
    return min(size) / min(trunk.size)


def _nearest_sizes(trunk: Trunk, shares: Sequence[float]) -> list[Size]:
    """Return the sizes whose sides are nearest to these shares of the picture's, each once."""
    fitting = list(trunk.maps)
    own_shares = np.array([_side_share(trunk, size) for size in fitting])
    return list(dict.fromkeys(fitting[np.abs(own_shares - share).argmin()] for share in shares))


def _cropped(trunk: Trunk, size: Size) -> tuple[Size, Size]:
    return size, sizes.tighter_crop(trunk.size, size)


def _all_losses(trunk: Trunk, measured: Mapping[Candidate, float]) -> dict[Candidate, float]:
    """Interpolate the loss of every size, and of its tighter crop if some of those were run.

    No size counts as better than a larger one, or as free. A crop changes every size's loss by the
    same factor, since a few rows cannot tell each size's own.
    """
    uncropped = [size for size, crop in measured if crop == trunk.size]
    removed = [0.0, *(1 - _side_share(trunk, size) for size in uncropped)]
    losses = np.maximum.accumulate([0.0, *(measured[size, trunk.size] for size in uncropped)])
    result: dict[Candidate, float] = {}
    for size in trunk.maps:
        amount = 1 - _side_share(trunk, size)
        # A loss grows with about the square of what is removed.
        root = np.interp(amount, removed, np.sqrt(losses)) * max(amount / removed[-1], 1)
        result[size, trunk.size] = float(root**2 + 1e-12 * amount)
    cropped = [(size, crop) for size, crop in measured if crop != trunk.size]
    if cropped:
        ratios = [max(measured[one], 1e-12) / result[one[0], trunk.size] for one in cropped]
        factor = math.prod(ratios) ** (1 / len(ratios))
        for size in trunk.maps:
            result.setdefault(_cropped(trunk, size), factor * result[size, trunk.size])
    return result
