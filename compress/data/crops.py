"""Add cropped and mirrored copies of pictures, for layers that the rows give too few samples.

A late convolution has few positions in a picture, and thousands of inputs at each. Fitted on a few
hundred pictures, it learns those by heart. A crop shows it the same things at another size and
place, which makes new samples.

A copy is fitted toward what the original computes for that very copy. So nothing here assumes that
a crop or a mirror image keeps a picture's meaning.
"""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ndspark.compress.data.rows import Chunk, Sample
from ndspark.compress.graph.costs import Costs
from ndspark.compress.graph.layers import Layer
from ndspark.compress.graph.network import Tensors
from ndspark.ml.feeding.feeder import Batch

# An input of four axes is taken for images if it has so many channels, and sides of this length.
_IMAGE_CHANNELS = (1, 3, 4)
_MIN_IMAGE_SIDE = 16

_SMALLEST_SIDE = 0.75  # A crop keeps at least this share of the height, and of the width.

_ENOUGH_SAMPLES = 5  # for each unknown. A layer that has so many asks for no copies.
_MOST_COPIES = 2  # Each copy takes as long to fit on as the rows themselves.
_MINOR_SHARE = 0.01  # A layer with less than this share of the MACs asks for none either.


def image_inputs(feeds: Tensors) -> dict[str, int]:
    """Find the inputs that are batches of images, and return the channel axis of each."""
    channel_axes = {}
    for name, array in feeds.items():
        if array.ndim != 4:
            continue
        if array.shape[1] in _IMAGE_CHANNELS and min(array.shape[2:]) >= _MIN_IMAGE_SIDE:
            channel_axes[name] = 1
        elif array.shape[3] in _IMAGE_CHANNELS and min(array.shape[1:3]) >= _MIN_IMAGE_SIDE:
            channel_axes[name] = 3
    return channel_axes


def copies_needed(layers: Iterable[Layer], costs: Costs, rows: int) -> int:
    """Return how many copies of each picture it takes to fit these layers on so many rows.

    Each output of a layer has an unknown for each value in a patch, and a sample at each position.
    """
    fewest = math.inf
    for layer in layers:
        macs = sum(costs.node_macs.get(use.result, 0) for use in layer.uses)
        if layer.kind == "conv" and macs >= _MINOR_SHARE * costs.total_macs:
            unknowns = layer.outputs if layer.is_wide else layer.patch_size
            fewest = min(fewest, rows * costs.count_positions(layer) / unknowns)
    if fewest >= _ENOUGH_SAMPLES:
        return 0
    return min(math.ceil(_ENOUGH_SAMPLES / fewest) - 1, _MOST_COPIES)


def crop_images(images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Enlarge a random part of each image of `(rows, channels, height, width)` to the full size."""
    crops = np.empty_like(images)
    for index, image in enumerate(images):
        crop = image.astype(np.float32, copy=False)
        for axis in (2, 1):
            side = image.shape[axis]
            length = (side - 1) * random.uniform(_SMALLEST_SIDE, 1)
            start = random.uniform(0, side - 1 - length)
            crop = _interpolate(crop, axis, np.linspace(start, start + length, side))
        crops[index] = crop if images.dtype.kind == "f" else np.rint(crop)
    return crops


def _interpolate(image: np.ndarray, axis: int, places: np.ndarray) -> np.ndarray:
    """Read `(channels, height, width)` at fractional places along one axis, linearly."""
    below = places.astype(int)
    shares = (places - below).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    lower = image.take(below, axis)
    return lower + shares * (image.take(below + 1, axis, mode="clip") - lower)


def _copy_of(batch: Batch, number: int) -> Batch:
    """Return a batch with its images cropped, and for an even `number` mirrored as well."""
    feeds, images = dict(batch.feeds), image_inputs(batch.feeds)
    # The pixels are the seed, so a batch always gives the same copies, whichever task reads it.
    seed = zlib.crc32(feeds[min(images)][0].tobytes())
    for name, channel_axis in images.items():
        # Each input gets the same random numbers, so that all the images of a row move together.
        random = np.random.default_rng([seed, number])
        crops = crop_images(np.moveaxis(feeds[name], channel_axis, 1), random)
        if number % 2 == 0:
            crops = crops[..., ::-1]
        feeds[name] = np.ascontiguousarray(np.moveaxis(crops, 1, channel_axis))
    return replace(batch, feeds=feeds, rows=batch.rows[:0])


@dataclass(frozen=True)
class _ChunkWithCrops(Chunk):
    """A chunk in which each batch of pictures has some copies beside it."""

    plain: Chunk
    copies: int

    def batches(self) -> list[Batch]:
        batches = []
        for batch in replace(self.plain, cells=self.cells).batches():
            # The copies come first, since a reader stops at the batch that completes its rows.
            if image_inputs(batch.feeds):
                batches += [_copy_of(batch, number) for number in range(self.copies)]
            batches.append(batch)
        return batches


def with_crops(sample: Sample, copies: int) -> Sample:
    """Return the sample with so many copies of each picture, which do not count as rows."""
    chunks = (
        _ChunkWithCrops(one.cells, one.feeder, one.batch_size, one, copies) for one in sample.chunks
    )
    return replace(sample, chunks=tuple(chunks))
