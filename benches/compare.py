#!/usr/bin/env python3
"""Reruns the figures in docs/performance.md: cifar beside PyTorch, on this machine, in one run.

    pip install -r benches/requirements.txt
    cargo build && benches/compare.py             # the comparisons on the CPU, about an hour
    benches/compare.py step inference             # chosen parts
    benches/compare.py best                       # one run with no peer; hours with only AVX2

Keep the machine otherwise idle. Each result is printed as a row of a Markdown table.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from timing import HERE, Finished, cost, median_run, note, python, rates, run, times

AVX2_ONLY = {"CIFAR_KERNELS": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
TRAIN_RATE, INFER_RATE = "train_images_per_second", "infer_images_per_second"
PEER_WIDTHS = (64, 256, 256)


class Comparison:
    def __init__(self, binary: Path, seeds: range, precision: str, scratch: Path) -> None:
        self.binary, self.seeds, self.precision, self.scratch = binary, seeds, precision, scratch

    def cifar(self, *arguments: object, env: Mapping[str, str] | None = None) -> Finished:
        return run(self.binary, *arguments, "--backend", "cpu", "--quiet", env=env)

    def batches(self) -> Path:
        run(self.binary, "download", "--quiet")
        return Path(os.environ.get("CIFAR_DATA_DIR", "data")) / "cifar-10-batches-bin"

    def model(self) -> Path:
        """Any model of the default shape; speed does not depend on its weights."""
        folder = self.scratch / "model"
        self.cifar("train", "--data", "shapes", "--run", folder, "--resume")
        return folder

    def bench(self, widths: tuple[int, ...], batch: int, env: Mapping[str, str] | None = None) -> Any:
        shape = ["--set", f"model.widths={list(widths)}", "--set", f"train.batch_size={batch}"]
        return self.cifar("bench", "--json", *shape, env=env).result

    def peer_speed(self, key: str, *arguments: object, env: Mapping[str, str] | None = None) -> float:
        """The better of eager and compiled."""
        modes: list[list[str]] = [[], ["--compile"]]
        return max(python("torch_peer.py", "speed", *arguments, *mode, env=env).result[key] for mode in modes)

    def step(self) -> None:
        ours = self.bench(PEER_WIDTHS, 500)
        peer = self.peer_speed(TRAIN_RATE, "--batch", 500, "--precision", self.precision)
        rates("Training step", ours[TRAIN_RATE], peer)
        for stage in ours["stages"]:
            of_peak = f", {stage['share_of_peak']:.0%} of the peak" if stage["share_of_peak"] else ""
            note(stage["stage"], f"{stage['share_of_step']:.1%} of the step{of_peak}")

    def avx2(self) -> None:
        peer = self.peer_speed(TRAIN_RATE, "--batch", 500, "--precision", "f32", "--steps", 3, env=AVX2_ONLY)
        rates("Training step, AVX2 and f32", self.bench(PEER_WIDTHS, 500, AVX2_ONLY)[TRAIN_RATE], peer)

    def shapes(self) -> None:
        others = [((32, 64, 128), 250), ((48, 160, 200), 333), ((128, 384, 512), 200)]
        for widths, batch in [(PEER_WIDTHS, 32), (PEER_WIDTHS, 128), (PEER_WIDTHS, 2000), *others]:
            options = ["--widths", *widths, "--batch", batch, "--precision", self.precision]
            peer = python("torch_peer.py", "speed", *options, "--steps", max(2, 1000 // batch)).result[TRAIN_RATE]
            rates(f"Training step, widths {widths}, batch {batch}", self.bench(widths, batch)[TRAIN_RATE], peer)

    def sizes(self) -> None:
        for size, batch in [(24, 500), (45, 200), (128, 32)]:
            shape = ["--set", f"data.size={size}", "--set", f"train.batch_size={batch}"]
            shape += ["--set", f"model.widths={list(PEER_WIDTHS)}"]
            options = ["--size", size, "--batch", batch, "--precision", self.precision, "--steps", 3]
            peer = python("torch_peer.py", "speed", *options).result[TRAIN_RATE]
            ours = self.cifar("bench", "--json", *shape).result[TRAIN_RATE]
            rates(f"Training step, {size}x{size}, batch {batch}", ours, peer)

    def inference(self) -> None:
        onnx = self.scratch / "model.onnx"
        run(self.binary, "export", "--run", self.model(), "--output", onnx)
        torch = self.peer_speed(INFER_RATE, "--batch", 125, "--precision", self.precision)
        runtime = python("other_peers.py", "onnx", onnx).result[INFER_RATE]
        rates(
            f"Inference (ONNX Runtime: {runtime:,.0f})", self.bench(PEER_WIDTHS, 500)[INFER_RATE], max(torch, runtime)
        )

    def train_seeds(self, preset: str, seeds: range) -> float:
        """The mean time of the whole process."""
        self.batches()
        runs = [
            self.cifar(
                "train", "--json", "--config", preset, "--seed", seed, "--run", self.scratch / f"{preset}-{seed}"
            )
            for seed in seeds
        ]
        with_tta = [100 * finished.result["accuracy_tta"] for finished in runs]
        single, ece = (statistics.mean(finished.result[key] for finished in runs) for key in ["accuracy", "ece"])
        seconds = statistics.mean(finished.seconds for finished in runs)
        each = ", ".join(f"{accuracy:.2f}" for accuracy in with_tta)
        scores = f"{statistics.mean(with_tta):.2f}% with TTA ({each}), {single:.2%} without, ECE {ece:.4f}"
        note(f"`{preset}`", f"{scores}, {seconds:.1f} s, {max(finished.megabytes for finished in runs):.0f} MB")
        return seconds

    def fast(self) -> None:
        self.train_seeds("fast", self.seeds)

    def best(self) -> None:
        self.train_seeds("best", self.seeds[:1])

    def train(self) -> None:
        seconds = self.train_seeds("default", self.seeds)
        peer = python("torch_peer.py", "train", "--data", self.batches(), "--precision", self.precision)
        note("PyTorch", f"{peer.result['accuracy_tta']:.2%} with TTA, {peer.megabytes:.0f} MB")
        times("Whole process to 94%", seconds, peer.seconds)

    def pngs(self, split: str, copies: int) -> Path:
        folder = self.scratch / f"{split}-{copies}"
        if not folder.exists():
            options = ["--batches", self.batches(), "--split", split, "--copies", copies]
            python("other_peers.py", "write-small", folder, *options)
        return folder

    def files(self) -> None:
        model, one, large = self.model(), self.scratch / "one", self.scratch / "large"
        (one / "class").mkdir(parents=True)
        shutil.copy(next(self.pngs("test", 1).glob("*/*.png")), one / "class")
        python("other_peers.py", "write-large", large)
        predict = [self.binary, "predict", "--run", model, "--format", "csv", "--quiet"]
        folders = {
            "one small PNG": one,
            "10,000 small PNGs": self.pngs("test", 1),
            "100,000 small PNGs": (many := self.pngs("test", 10)),
            "200 twelve-megapixel JPEGs": large,
        }
        for name, folder in folders.items():
            ours = median_run(*predict, folder, repeats=21) if folder == one else run(*predict, folder, "--backend=cpu")
            title = f"`predict` on {name}"
            if folder == many:
                cost(title, ours)
            else:
                peer = python("other_peers.py", "predict", folder, "--precision", self.precision)
                times(f"{title} ({ours.megabytes:.0f} MB)", ours.seconds, peer.seconds)
            if folder != one:
                ours = run(self.binary, "download", "--data", folder, "--quiet")
                times(f"Importing {name}", ours.seconds, python("other_peers.py", "import", folder).seconds)

    def commands(self) -> None:
        """What has no peer."""
        model, batches, fresh = self.model(), self.batches(), self.scratch / "data"
        fresh.mkdir()
        shutil.copy(batches.parent / "cifar-10-binary.tar.gz", fresh)
        cost("Unpacking", run(self.binary, "download", "--quiet", env={"CIFAR_DATA_DIR": str(fresh)}))
        for seed in range(1000):
            copy = self.scratch / "many" / str(seed)
            copy.mkdir(parents=True)
            shutil.copy(model / "config.toml", copy)
            summary = json.loads((model / "summary.json").read_text())
            (copy / "summary.json").write_text(json.dumps({**summary, "seed": seed}))
        quick: dict[str, list[object]] = {
            "Start-up": ["--version"],
            "Loading": ["download", "--data", batches, "--quiet"],
            "`export`": ["export", "--run", model],
            "`compare`, one run": ["compare", model],
            "`compare`, 1,000 runs": ["compare", self.scratch / "many"],
        }
        for name, arguments in quick.items():
            cost(name, median_run(self.binary, *arguments, repeats=7))

        # An epoch of one tiny step is nearly all checkpoint.
        tiny = ["--data", "shapes", "--set", "data.fraction=0.002", "--set", "data.validation=0", "--epochs", 100]
        seconds = self.cifar("train", *tiny, "--run", self.scratch / "tiny", "--json").result["train_seconds"]
        note("A step on four images, with its checkpoint", f"{10 * seconds:.0f} ms")
        trained = self.scratch / "brief"
        self.cifar("train", "--epochs", 0.3, "--run", trained)
        cost("`eval`", self.cifar("eval", "--run", trained))
        cost("`eval --no-tta`", self.cifar("eval", "--run", trained, "--no-tta"))
        gallery = ["--html", self.scratch / "gallery.html"]
        cost("`predict --html`, 10,000 PNGs", self.cifar("predict", self.pngs("test", 1), "--run", model, *gallery))

    def budgets(self) -> None:
        self.batches()
        for budget in ["45s", "90s"]:
            ours = self.cifar(
                "train", "--json", "--time", budget, "--seed", self.seeds[0], "--run", self.scratch / budget
            )
            cost(f"`--time {budget}`", ours, f"{ours.result['accuracy_tta']:.2%} with TTA")

    def scale(self) -> None:
        """One epoch of CIFAR-10 as image folders, and of the same with each training image under ten names."""
        for copies in [1, 10]:
            root = self.scratch / f"scale-{copies}"
            root.mkdir()
            (root / "train").symlink_to(self.pngs("train", copies).resolve())
            (root / "test").symlink_to(self.pngs("test", 1).resolve())
            ours = self.cifar("train", "--json", "--data", root, "--epochs", 1, "--run", f"{root}-run")
            cost(f"{50_000 * copies:,} training files", ours, f"{ours.result['accuracy_tta']:.2%} with TTA")


def main() -> None:
    rate_parts = ["step", "avx2", "shapes", "sizes", "inference"]
    cpu_parts = [*rate_parts, "files", "commands", "budgets", "scale", "fast", "train"]
    parts = [*cpu_parts, "best"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=cpu_parts, help=f"any of {', '.join(parts)}")
    parser.add_argument("--binary", type=Path, default=HERE.parent / "target/debug/cifar")
    parser.add_argument("--seeds", type=int, nargs=2, default=[201, 205], metavar=("FIRST", "LAST"))
    parser.add_argument("--precision", default="bf16", help="PyTorch's; f32 on a CPU without bf16")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the runs")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(unknown)}")

    scratch = args.keep or Path(tempfile.mkdtemp())
    scratch.mkdir(exist_ok=True)
    comparison = Comparison(args.binary.resolve(), range(args.seeds[0], args.seeds[1] + 1), args.precision, scratch)
    print("| | cifar | Peer | Ratio |\n|---|---|---|---|")
    try:
        for name in args.parts:
            part: Callable[[], None] = getattr(comparison, name)
            part()
    finally:
        if not args.keep:
            shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
