"""Measure shards against loose files, and tar reading against the webdataset library: python -m benchmarks.shards

The images are synthetic JPEG files of ImageNet's size. By default the encoder has 224-pixel inputs and negligible cost,
so the time is that of reading and decoding. The number of shards is fixed, so the larger size has larger shards.
"""

import os
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import click
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import webdataset
from torchvision import transforms

from benchmarks import synthetic_data
from benchmarks.process import measure_process
from benchmarks.random_models import TINY_CLIP_CONFIG, save_random_model
from benchmarks.timing import Table, Tables, json_option, measure_ms, print_tables
from dop_rt import Classifier
from dop_rt.data.input_scanner import iter_images
from dop_rt.data.sources import ImageSource
from dop_rt.utils.cache import get_cache_directory
from dop_rt.utils.cpu import get_cpu_count

_LABELS = ["dog", "horse", "house"]
_VIEW_SIZE = 224
_MODEL_CONFIG = TINY_CLIP_CONFIG | {
    "vision_cfg": TINY_CLIP_CONFIG["vision_cfg"] | {"image_size": _VIEW_SIZE, "patch_size": 56, "layers": 1}
}
_ROW_GROUP_SIZE = 100  # as `datasets` writes images
_BATCH_SIZE = 32
_FILES = "files"
_THROUGHPUT_COLUMN = "images/s"


def _write_tar(paths: Sequence[Path], shard_path: Path) -> None:
    with tarfile.open(shard_path, "w") as archive:
        for path in paths:
            archive.add(path, path.name)


def _write_zip(paths: Sequence[Path], shard_path: Path) -> None:
    with zipfile.ZipFile(shard_path, "w") as archive:
        for path in paths:
            archive.write(path, path.name)


def _write_parquet(paths: Sequence[Path], shard_path: Path) -> None:
    cells = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    pq.write_table(pa.table({"image": cells, "label": range(len(cells))}), shard_path, _ROW_GROUP_SIZE)


_WRITERS = {"tar": _write_tar, "zip": _write_zip, "parquet": _write_parquet}


def _write_inputs(directory: Path, image_count: int, shard_count: int) -> None:
    """Write the same images to the subdirectories `files`, `tar`, `zip` and `parquet`."""
    for name in (_FILES, *_WRITERS):
        (directory / name).mkdir(parents=True)
    paths = synthetic_data.write_photo_jpegs(image_count, directory / _FILES)
    for name, write_shard in _WRITERS.items():
        for index in range(shard_count):
            write_shard(paths[index::shard_count], directory / name / f"{index}.{name}")
    os.sync()


def _clear_stores() -> None:
    shutil.rmtree(get_cache_directory() / "features", ignore_errors=True)


def _touch_shards(directory: Path) -> None:
    """Change the shards' versions, so that their cached member lists are not used."""
    for name in _WRITERS:
        for path in (directory / name).iterdir():
            path.touch()


def _run_rounds(rows: Mapping[str, Callable[[], dict[str, float]]], round_count: int) -> Table:
    """Return each row's median measurements. The order of the rows is reversed after every round."""
    names = list(rows)
    results: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for _ in range(round_count):
        for name in names:
            results[name].append(rows[name]())
        names.reverse()
    return {
        name: {column: median(result[column] for result in rounds) for column in rounds[0]}
        for name, rounds in results.items()
    }


def _measure_command(directory: Path, name: str, image_count: int, options: Sequence[str]) -> dict[str, float]:
    """Run `dop-rt classify` as a new process, with an empty embedding store."""
    _clear_stores()
    _touch_shards(directory)
    output = directory / "results.jsonl"
    output.unlink(missing_ok=True)
    row = measure_process(get_cache_directory(), "classify", directory / name, *options, "-q", "-o", output)
    assert output.read_bytes().count(b"\n") == image_count
    return row | {_THROUGHPUT_COLUMN: image_count / row["time (s)"]}


def _read_bytes(shard_paths: Sequence[str]) -> int:
    return sum(bool(source.open().read()) for source in iter_images(shard_paths) if isinstance(source, ImageSource))


def _read_bytes_with_webdataset(shard_paths: Sequence[str]) -> int:
    return sum(bool(sample["jpg"]) for sample in webdataset.WebDataset(shard_paths, shardshuffle=False))


def _classify(classifier: Classifier, shard_paths: Sequence[str]) -> int:
    new_classifier = Classifier(_LABELS, classifier.backbone, method=classifier.settings)  # opens the emptied store
    return sum(not prediction.error for prediction in new_classifier.classify_many(iter_images(shard_paths)))


def _load_batches_with_webdataset(shard_paths: Sequence[str]) -> int:
    """Produce an encoder's input with one worker process for each core. No encoder runs."""
    resize = transforms.Resize(_VIEW_SIZE, transforms.InterpolationMode.BICUBIC)
    steps = [resize, transforms.CenterCrop(_VIEW_SIZE), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    dataset = webdataset.WebDataset(shard_paths, shardshuffle=False).decode("pil").to_tuple("jpg")
    batches = dataset.map_tuple(transforms.Compose(steps)).batched(_BATCH_SIZE)
    worker_count = min(get_cpu_count(), len(shard_paths))
    loader = torch.utils.data.DataLoader(batches, None, num_workers=worker_count, multiprocessing_context="fork")
    return sum(len(images) for (images,) in loader)


def _measure_reader(directory: Path, read: Callable[[Sequence[str]], int], image_count: int) -> dict[str, float]:
    _clear_stores()
    _touch_shards(directory)
    shard_paths = sorted(map(str, (directory / "tar").iterdir()))
    counts = []
    elapsed_ms = measure_ms(lambda: counts.append(read(shard_paths)))
    assert counts == [image_count]
    return {_THROUGHPUT_COLUMN: 1000 * image_count / elapsed_ms}


def _measure_shards(image_counts: Sequence[int], shard_count: int, round_count: int, bundle: str | None) -> Tables:
    with tempfile.TemporaryDirectory() as root, patch.dict(os.environ, DOP_RT_CACHE=os.path.join(root, "cache")):
        backbone_name = save_random_model(Path(root), "minimal", _MODEL_CONFIG)
        minimal_bundle = synthetic_data.write_minimal_bundle(backbone_name, Path(root, "bundle"))
        classifier = Classifier(_LABELS, bundle=minimal_bundle, method="ensemble", engine="torch", precision="fp32")
        model_options = [f"--bundle={minimal_bundle}", "--method=ensemble", "--engine=torch", "--precision=fp32"]
        options = [*([f"--bundle={bundle}"] if bundle else model_options), *(f"--label={name}" for name in _LABELS)]
        readers: dict[str, Callable[[Sequence[str]], int]] = {
            "bytes: dop-rt": _read_bytes,
            "bytes: webdataset": _read_bytes_with_webdataset,
            "predictions: dop-rt": partial(_classify, classifier),
            "encoder input: webdataset": _load_batches_with_webdataset,
        }
        for image_count in image_counts:
            directory = Path(root, str(image_count))
            _write_inputs(directory, image_count, shard_count)
            measure_process(get_cache_directory(), "classify", directory / _FILES / "0.jpg", *options, "-q")  # warm-up
            rows_by_title = {
                f"dop-rt classify, {image_count:,} images": {
                    name: partial(_measure_command, directory, name, image_count, options)
                    for name in (_FILES, *_WRITERS)
                },
                f"reading tar, {image_count:,} images": {
                    name: partial(_measure_reader, directory, read, image_count) for name, read in readers.items()
                },
            }
            for title, rows in rows_by_title.items():
                yield title, _run_rounds(rows, round_count)
            shutil.rmtree(directory)


@click.command(help=__doc__)
@click.option("--images", "image_counts", type=int, multiple=True, default=[2000, 20000], show_default=True)
@click.option("--shards", "shard_count", default=4, show_default=True)
@click.option("--rounds", "round_count", default=3, show_default=True)
@click.option("--bundle", type=click.Path(exists=True), help="Run the commands with this model instead.")
@json_option
def main(
    image_counts: Sequence[int], shard_count: int, round_count: int, bundle: str | None, json_path: Path | None
) -> None:
    print_tables(_measure_shards(image_counts, shard_count, round_count, bundle), json_path)


if __name__ == "__main__":
    main()
