"""The loaders that `benchmarks.loaders` compares on JPEG files, resized to one shape.

`loaders_peers` says what each of these classes offers.
"""

import functools
import io
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader

from ndspark.ml.torch import Dataset
from ndspark.spark_ext import ImageType, convert, session, write_table

WORKERS = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}


def resize(shape):
    from torchvision.transforms import v2

    return v2.Compose([v2.Resize(shape[1:]), v2.PILToTensor()])


class NdsparkPhotos:
    """ndspark's loader for torch, which decodes and resizes on its own threads."""

    name = "ndspark"
    module = "ndspark"
    modes = ("Dataset",)

    def write(self, path, jpegs, labels):
        raw = path.with_name("input.parquet")
        image_type = pa.struct([("data", pa.binary()), ("uri", pa.string())])
        table = pa.table(
            {"image": pa.array([(d, None) for d in jpegs], image_type), "label": labels}
        )
        pq.write_table(table, raw, row_group_size=64, use_dictionary=False)
        df = session().read.parquet(str(raw))
        write_table(df.select(convert.wrap(df.image, ImageType()).alias("image"), "label"), path)
        raw.unlink()

    def open(self, path, shape, batch_size, mode):
        size = {"image_size": shape[1:], "channels_first": True}
        dataset = Dataset(path, batch_size=batch_size, shuffle=True, **size)

        def epoch(number):
            dataset.set_epoch(number)
            return ((batch["image"], batch["label"]) for batch in dataset)

        return epoch


class TorchvisionFolder:
    """torchvision's ImageFolder as it is usually used, with Pillow."""

    name = "ImageFolder"
    module = "torchvision"
    modes = ("two workers",)

    def write(self, path, jpegs, labels):
        for number, (data, label) in enumerate(zip(jpegs, labels, strict=True)):
            (path / str(label)).mkdir(parents=True, exist_ok=True)
            (path / str(label) / f"{number}.jpg").write_bytes(data)

    def open(self, path, shape, batch_size, mode):
        from torchvision import datasets

        folder = datasets.ImageFolder(path, resize(shape), **self.options())
        loader = DataLoader(folder, batch_size, shuffle=True, **WORKERS)
        return lambda _: loader

    def options(self):
        return {}


class TorchvisionTensors(TorchvisionFolder):
    """ImageFolder without Pillow: torchvision decodes each file, and resizes the uint8 tensor."""

    name = "ImageFolder on tensors"
    modes = ("decode_image, two workers",)

    def options(self):
        from torchvision.io import decode_image

        return {"loader": functools.partial(decode_image, mode="RGB")}


class WebDataset:
    """Eight tar files, shuffled by file and then in a buffer."""

    name = "WebDataset"
    module = "webdataset"
    modes = ("two workers",)

    def write(self, path, jpegs, labels):
        path.mkdir()
        for shard in range(8):
            with tarfile.open(path / f"{shard}.tar", "w") as tar:
                for number in range(shard, len(jpegs), 8):
                    for suffix, data in [("jpg", jpegs[number]), ("cls", b"%d" % labels[number])]:
                        member = tarfile.TarInfo(f"{number}.{suffix}")
                        member.size = len(data)
                        tar.addfile(member, io.BytesIO(data))

    def open(self, path, shape, batch_size, mode):
        import webdataset

        shards = webdataset.WebDataset(sorted(map(str, path.iterdir())), shardshuffle=8)
        rows = shards.shuffle(1000).decode("pil").to_tuple("jpg", "cls")
        loader = DataLoader(rows.map_tuple(resize(shape), torch.tensor), batch_size, **WORKERS)
        return lambda _: loader
