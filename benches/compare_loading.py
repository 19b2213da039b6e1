"""Compares loading CIFAR-10's 60,000 images, in each form, with the usual Python loader for that form.

python benches/compare_loading.py CIFAR BATCHES_DIRECTORY WORK_DIRECTORY [--python2 PYTHON] [--scaling] [FORM ...]

The forms are written to WORK_DIRECTORY once. cifar's time is the whole `cifar download --data FORM` process, which
also hashes the images and searches them for copies. Python's excludes its start-up and imports, and ends with one
array in memory. It needs NumPy, Pillow, pandas and datasets.
"""

import argparse
import io
import pickle
import resource
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd
import timing
from PIL import Image

TRAIN_COUNT = 50_000
BATCH_NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


def decode_images(files: Iterable[Any]) -> Any:
    return np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])


def load_pickles(path: Path) -> Any:
    """As torchvision's CIFAR10 does, without its MD5 check."""
    batches = [pickle.loads((path / name).read_bytes(), encoding="latin1")["data"] for name in BATCH_NAMES]
    return np.vstack(batches).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def load_packed_pickles(path: Path) -> Any:
    with tempfile.TemporaryDirectory() as directory, tarfile.open(path) as archive:
        archive.extractall(directory)
        return load_pickles(Path(directory) / "cifar-10-batches-py")


def load_parquet(path: Path) -> Any:
    with tempfile.TemporaryDirectory() as cache:
        shards = [datasets.Dataset.from_parquet(str(file), cache_dir=cache) for file in path.iterdir()]
        return np.stack([np.asarray(row["img"]) for shard in shards for row in shard])


def load_table(path: Path) -> Any:
    return decode_images(path / "train" / f"{name}.png" for name in pd.read_csv(path / "trainLabels.csv")["id"])


def load_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return decode_images(io.BytesIO(archive.read(name)) for name in archive.namelist() if name.endswith(".png"))


def load_tar(path: Path) -> Any:
    with tarfile.open(path, "r|gz") as archive:
        return decode_images(io.BytesIO(file.read()) for file in map(archive.extractfile, archive) if file)


PYTHON_LOADERS: dict[str, Callable[[Path], Any]] = {
    "cifar-10-batches-py": load_pickles,
    "python.tar.gz": load_packed_pickles,
    "arrays.npz": lambda path: dict(np.load(path)),
    "compressed.npz": lambda path: dict(np.load(path)),
    "parquet": load_parquet,
    "kaggle": load_table,
    "classes": lambda path: decode_images(sorted(path.rglob("*.png"))),
    "classes.zip": load_zip,
    "classes.tar.gz": load_tar,
}


def write_parquet(directory: Path, files: list[bytes], labels: Any, class_names: list[str]) -> None:
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=class_names)})
    for start in range(0, len(files), 10_000):
        rows = slice(start, start + 10_000)
        columns = {"img": [{"bytes": file, "path": None} for file in files[rows]], "label": labels[rows]}
        name = f"{'train' if rows.stop < len(files) else 'test'}-{start:06}.parquet"
        datasets.Dataset.from_dict(columns, features).to_parquet(directory / name)


def encode_png(image: Any) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "PNG")
    return stream.getvalue()


def write_forms(batches: Path, work: Path, python2: str) -> None:
    records = np.concatenate([np.fromfile(batches / f"{name}.bin", np.uint8) for name in BATCH_NAMES]).reshape(-1, 3073)
    images = np.ascontiguousarray(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    labels, class_names = records[:, 0], (batches / "batches.meta.txt").read_text().split()
    arrays: dict[str, Any] = {
        "x_train": images[:TRAIN_COUNT],
        "y_train": labels[:TRAIN_COUNT],
        "class_names": np.array(class_names),
    }
    arrays |= {"x_test": images[TRAIN_COUNT:], "y_test": labels[TRAIN_COUNT:]}
    np.savez(work / "arrays.npz", **arrays)
    np.savez_compressed(work / "compressed.npz", **arrays)
    script = timing.HERE.parent / "tests/fixtures/make_python2_pickles.py"
    subprocess.run([python2, script, work / "arrays.npz", work], check=True)
    shutil.make_archive(str(work / "python"), "gztar", work, "cifar-10-batches-py")

    files = [encode_png(image) for image in images]
    write_parquet(work / "parquet", files, labels, class_names)
    (work / "kaggle/train").mkdir(parents=True)
    for index, (file, label) in enumerate(zip(files, labels)):
        directory = work / "classes" / ("train" if index < TRAIN_COUNT else "test") / class_names[label]
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{index}.png").write_bytes(file)
        (work / f"kaggle/train/{index}.png").hardlink_to(directory / f"{index}.png")
    pd.Series(np.array(class_names)[labels], name="label").to_csv(work / "kaggle/trainLabels.csv", index_label="id")
    for archive_format in ["zip", "gztar"]:
        shutil.make_archive(str(work / "classes"), archive_format, work / "classes")


def measure(load: Callable[[], object], who: int) -> tuple[float, float]:
    """The wall-clock and CPU seconds of `load`."""
    before, start = resource.getrusage(who), time.perf_counter()
    load()
    after = resource.getrusage(who)
    return time.perf_counter() - start, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def report_scaling(cifar: Path, work: Path) -> None:
    """Peak memory for 60,000 and 600,000 images, which are distinct because each repeat is shifted and recoloured."""
    arrays = np.load(work / "arrays.npz")
    images, labels = (np.concatenate([arrays[f"{key}_train"], arrays[f"{key}_test"]]) for key in "xy")
    for repeat_count in [1, 10]:
        path = work / f"repeated-{repeat_count}.npz"
        if not path.exists():
            repeats = [np.roll(images, (3 * index, index), (2, 3)) for index in range(repeat_count)]
            np.savez(path, x=np.concatenate(repeats), y=np.tile(labels, repeat_count))
            del repeats
        # Through a small process, because a child's peak memory includes that of its parent.
        code = "import sys, timing; timing.cost(sys.argv[1], timing.run(*sys.argv[2:]))"
        name = f"{repeat_count * len(images):,} images"
        subprocess.run([sys.executable, "-c", code, name, cifar, "download", "-q", "--data", path], cwd=timing.HERE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["cifar", "batches", "work"]:
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("forms", nargs="*", default=list(PYTHON_LOADERS))
    parser.add_argument("--python2", default="python2", help="a Python 2.7 that has NumPy, to write the pickles")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each loader, of which the fastest counts")
    parser.add_argument("--scaling", action="store_true", help="also measure memory at ten times the size")
    arguments = parser.parse_intermixed_args()
    datasets.disable_progress_bars()
    if not arguments.work.exists():
        arguments.work.mkdir()
        write_forms(arguments.batches, arguments.work, arguments.python2)
    print("| Form | cifar | Python | Ratio |\n|---|---|---|---|")
    for form in arguments.forms:
        load = partial(timing.run, arguments.cifar, "download", "--quiet", "--data", arguments.work / form)
        ours = min(measure(load, resource.RUSAGE_CHILDREN) for _ in range(arguments.repeats))
        load_in_python = partial(PYTHON_LOADERS[form], arguments.work / form)
        peer = min(measure(load_in_python, resource.RUSAGE_SELF) for _ in range(arguments.repeats))
        timing.times(form, ours[0], peer[0])
        timing.times(f"{form}, CPU time", ours[1], peer[1])
    if arguments.scaling:
        report_scaling(arguments.cifar, arguments.work)


if __name__ == "__main__":
    main()
