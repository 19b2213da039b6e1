#!/usr/bin/env python3
"""The other baselines of compare.py, ONNX Runtime and Pillow with PyTorch, and the files that they read."""

import argparse
import json
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageOps

BATCH = 125


def write_small(folder: Path, batches: Path, split: str, copies: int) -> None:
    """CIFAR-10's images as PNGs, in a folder for each class. Further copies are hard links."""
    classes = (batches / "batches.meta.txt").read_text().split()
    files = sorted(batches.glob("test_batch.bin" if split == "test" else "data_batch_?.bin"))
    for index, record in enumerate(np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, 3073)):
        path = folder / classes[record[0]] / f"{index:05}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(record[1:].reshape(3, 32, 32).transpose(1, 2, 0)).save(path)
        for copy in range(1, copies):
            os.link(path, path.with_stem(f"{path.stem}-{copy}"))


def write_large(folder: Path) -> None:
    """Two generated 4000x3000 JPEGs of a photograph's file size, each under 100 names."""
    random = np.random.default_rng(0)
    for name in ["a", "b"]:
        smooth = Image.fromarray(random.integers(20, 235, (120, 160, 3), np.uint8)).resize((4000, 3000))
        grainy = np.asarray(smooth) + random.integers(0, 14, (3000, 4000, 1), np.uint8)
        (folder / name).mkdir(parents=True)
        Image.fromarray(grainy).save(folder / name / "0.jpg", quality=90)
        for copy in range(1, 100):
            os.link(folder / name / "0.jpg", folder / name / f"{copy}.jpg")


def decode(path: Path) -> npt.NDArray[np.uint8]:
    upright = ImageOps.exif_transpose(Image.open(path))
    return np.asarray(upright.convert("RGB").resize((32, 32), Image.Resampling.BILINEAR))


def load(folder: Path) -> npt.NDArray[np.uint8]:
    """On every core, as a DataLoader's workers would."""
    with ProcessPoolExecutor() as pool:
        return np.stack(list(pool.map(decode, sorted(folder.glob("*/*")), chunksize=16)))


def predict(folder: Path, precision: str) -> None:
    """Six views of each picture, as `cifar predict` takes."""
    pixels = load(folder)
    import torch
    import torch_peer

    torch_peer.keep_freed_memory()
    rates = {"bias_lr": 1.0, "head_lr": 1.0, "batch": BATCH, "eval_batch": BATCH}
    settings = argparse.Namespace(widths=[64, 256, 256], device="cpu", precision=precision, compile=False, **rates)
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    torch_peer.accuracy(torch_peer.Trainer(settings), images, torch.zeros(len(images)), tta=True)


def onnx_rate(model: Path) -> float:
    import onnxruntime

    session, images = onnxruntime.InferenceSession(model), np.random.rand(BATCH, 3, 32, 32).astype(np.float32)
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        session.run(None, {"image": images})
        seconds.append(time.perf_counter() - start)
    return BATCH / statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["write-small", "write-large", "import", "predict", "onnx"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--batches", type=Path)
    parser.add_argument("--split", choices=["train", "test"], default="test")
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--precision", default="bf16")
    args = parser.parse_args()
    match args.job:
        case "write-small":
            write_small(args.path, args.batches, args.split, args.copies)
        case "write-large":
            write_large(args.path)
        case "import":
            load(args.path)
        case "predict":
            predict(args.path, args.precision)
        case "onnx":
            print(json.dumps({"infer_images_per_second": onnx_rate(args.path)}))


if __name__ == "__main__":
    main()
