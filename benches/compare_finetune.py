#!/usr/bin/env python3
"""Compares `cifar train --config finetune` with finetune_peer.py, as whole processes. Prints a Markdown table.

    pip install torch torchvision timm
    compare_finetune.py PATH_TO_CIFAR DIRECTORY --threads 1
    compare_finetune.py PATH_TO_CIFAR DIRECTORY --from-cifar10 data/cifar-10-batches-bin

DIRECTORY has train/ and test/, with a directory for each class. With --from-cifar10 it is first filled with 100
training images a class and the test images. Run each side once beforehand, so that the weights are cached.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import timing
from PIL import Image

IMAGES_PER_CLASS = 100


def write_cifar10_subset(batches: Path, directory: Path) -> None:
    for split, file, limit in [("train", "data_batch_5.bin", IMAGES_PER_CLASS), ("test", "test_batch.bin", None)]:
        records = np.fromfile(batches / file, np.uint8).reshape(-1, 3073)
        for label in range(10):
            class_directory = directory / split / str(label)
            class_directory.mkdir(parents=True)
            for index, record in enumerate(records[records[:, 0] == label][:limit]):
                Image.fromarray(record[1:].reshape(3, 32, 32).transpose(1, 2, 0)).save(class_directory / f"{index}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--from-cifar10", type=Path, metavar="BATCHES")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=3, help="0 skips the peer")
    args = parser.parse_args()
    if args.from_cifar10:
        write_cifar10_subset(args.from_cifar10, args.directory)

    ours = []
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as run:
            options = ["--seed", seed, "--threads", args.threads, "--backend", "cpu", "--run", run, "--json", "--quiet"]
            ours.append(timing.run(args.cifar, "train", "--config", "finetune", "--data", args.directory, *options))
        print(ours[-1].stdout, end="", file=sys.stderr)
    environment = {"OMP_NUM_THREADS": str(args.threads)}
    peer = [
        timing.python("finetune_peer.py", args.directory, "--seed", seed, env=environment)
        for seed in range(args.peer_seeds)
    ]

    print("| | Test accuracy | Whole process | Peak memory |\n|---|---|---|---|")
    for name, runs, key in [("cifar", ours, "accuracy_tta"), ("timm", peer, "accuracy")]:
        if runs:
            accuracy = statistics.mean(run.result[key] for run in runs)
            seconds, megabytes = statistics.mean(run.seconds for run in runs), max(run.megabytes for run in runs)
            print(f"| {name}, {len(runs)} seeds | {accuracy:.1%} | {seconds:.0f} s | {megabytes:.0f} MB |")


if __name__ == "__main__":
    main()
