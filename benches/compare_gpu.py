#!/usr/bin/env python3
"""Reruns the GPU figures in docs/performance.md: cifar beside PyTorch on an NVIDIA GPU, in one run.

    pip install -r benches/requirements.txt
    cargo build && benches/compare_gpu.py --data data/cifar-10-batches-bin

`--smoke` checks the script itself on any adapter, lavapipe included: tiny generated workloads, with PyTorch on the CPU.
Keep the machine otherwise idle. Each result is printed as a row of a Markdown table.
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from timing import HERE, Finished, cost, note, python, rates, run, times

WORKLOADS = ["airbench:1000", "airbench:2000", "resnet18:128", "resnet18:1000"]
SMOKE_WORKLOADS = ["airbench:2"]
SMOKE_SETTINGS = ["--set", "model.widths=[16,16]", "--set", "data.size=5", "--set", "augment.shift=1"]


def write_smoke_batches(directory: Path) -> None:
    """Two classes of noise in CIFAR-10's binary format, which differ in brightness."""
    generator = random.Random(0)
    directory.mkdir()
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        records = ([label, *(128 * label + generator.randrange(128) for _ in range(3072))] for label in [0, 1] * 10)
        (directory / f"{name}.bin").write_bytes(b"".join(map(bytes, records)))


class Comparison:
    def __init__(self, args: argparse.Namespace, directory: Path) -> None:
        self.args, self.directory = args, directory
        self.settings = SMOKE_SETTINGS if args.smoke else []
        self.peer_device = "cpu" if args.smoke else "cuda"
        # Empty caches of shaders and of self-tests make the first run cold.
        names = ["__GL_SHADER_DISK_CACHE_PATH", "XDG_CACHE_HOME"]
        self.environment = dict.fromkeys(names, str(directory))

    def run_cifar(self, *arguments: object) -> Finished:
        return run(self.args.binary, *arguments, "--backend", "gpu", "--json", "--quiet", env=self.environment)

    def train_seed(self, seed: int) -> Finished:
        options = ["--data", self.args.data, "--seed", seed, "--run", self.directory / str(seed)]
        return self.run_cifar("train", *options, *self.settings, *(["--epochs", 10] if self.args.smoke else []))

    def compare_training(self) -> None:
        first_seed, last_seed = self.args.seeds
        cost("Cold `cifar train`", self.train_seed(first_seed - 1))
        runs = [self.train_seed(seed) for seed in range(first_seed, last_seed + 1)]
        accuracies = [100 * finished.result["accuracy_tta"] for finished in runs]
        each = ", ".join(f"{accuracy:.2f}" for accuracy in accuracies)
        note(runs[0].result["hardware"], f"{statistics.mean(accuracies):.2f}% with TTA ({each})")
        options = ["--batch", 10, "--epochs", 1, "--precision", "f32"] if self.args.smoke else ["--precision", "f16"]
        peer = python("torch_peer.py", "train", "--data", self.args.data, "--device", self.peer_device, *options)
        note(f"PyTorch {peer.result['torch']}", f"{peer.result['accuracy_tta']:.2%} with TTA")
        times("Whole warm process", statistics.mean(finished.seconds for finished in runs), peer.seconds)
        train_seconds = statistics.mean(finished.result["train_seconds"] for finished in runs)
        times("Training alone", train_seconds, peer.result["train_seconds"])
        evaluations = [self.run_cifar("eval", "--run", self.directory / str(first_seed)) for _ in range(2)]
        cost("Warm `cifar eval`", evaluations[-1])

    def compare_rates(self) -> None:
        workloads = SMOKE_WORKLOADS if self.args.smoke else WORKLOADS
        peer = python("gpu_peer.py", *workloads, "--device", self.peer_device).result
        for workload in workloads:
            network, batch_size = workload.split(":")
            preset = "default" if network == "airbench" else network
            options = ["--config", preset, "--set", f"train.batch_size={batch_size}", *self.settings]
            ours = self.run_cifar("bench", *options).result
            for job, name in [("train", f"Training step, {workload}"), ("infer", f"Inference, {network}")]:
                for mode, rate in peer[workload][job].items():
                    rates(f"{name}, beside {mode}", ours[f"{job}_images_per_second"], rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help="directory with CIFAR-10's binary batches")
    source.add_argument("--smoke", action="store_true")
    parser.add_argument("--binary", type=Path, default=HERE.parent / "target/debug/cifar")
    parser.add_argument("--seeds", type=int, nargs=2, default=[301, 305], metavar=("FIRST", "LAST"))
    args = parser.parse_args()
    print("| | cifar | Peer | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        if args.smoke:
            args.data = Path(directory) / "batches"
            write_smoke_batches(args.data)
        comparison = Comparison(args, Path(directory))
        comparison.compare_training()
        comparison.compare_rates()


if __name__ == "__main__":
    main()
