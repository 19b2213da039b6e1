#!/usr/bin/env python3
"""Compares the ResNets' training step, inference and memory with PyTorch and ONNX Runtime, on the CPU.

    pip install -r benches/requirements.txt
    cargo build && benches/compare_networks.py    # the default workloads, in a few minutes
    benches/compare_networks.py resnet34:48:50    # NETWORK:SIZE:BATCH

Keep the machine otherwise idle. Each result is printed as a row of a Markdown table. cifar's step includes
augmentation, and its memory is the peak of all of `cifar bench`. PyTorch's rates are with an allocator that keeps freed
memory, and its peak memory is that of a run with the default allocator.
"""

import argparse
import os
import tempfile
from pathlib import Path

from timing import HERE, python, rates, run

WORKLOADS = ["resnet18:32:128", "wrn-16-4:32:128", "resnet20:32:128", "resnet56:32:128", "resnet18:224:32"]


def compare_workload(workload: str, args: argparse.Namespace, onnx_path: Path) -> None:
    network, size, batch_size = workload.split(":")
    label = f"{network}, {size}x{size}"
    shape = ["--size", size, "--batch-size", batch_size, "--threads", args.threads]
    ours = run(args.binary, "bench", "--json", "--quiet", "--backend", "cpu", "--model", network, *shape)

    def measure_peer(job: str, modes: list[list[str]]) -> float:
        options = [network, *shape, "--precision", args.precision, "--onnx", onnx_path]
        return max(python("network_peer.py", job, *options, *mode).result for mode in modes)

    modes: list[list[str]] = [[], ["--compile"]] if args.compile else [[]]
    step_rate = measure_peer("train", modes)
    rates(f"Training step, {label}, batch {batch_size}", ours.result["train_images_per_second"], step_rate)
    torch_rate, onnx_rate = measure_peer("infer", modes), measure_peer("onnx", [[]])
    name = f"Inference, {label} (PyTorch {torch_rate:,.0f}, ONNX Runtime {onnx_rate:,.0f})"
    rates(name, ours.result["infer_images_per_second"], max(torch_rate, onnx_rate))
    peer = python("network_peer.py", "train", network, *shape, "--precision", args.precision, "--default-allocator")
    ratio = ours.megabytes / peer.megabytes
    print(f"| Peak memory, {label} | {ours.megabytes:,.0f} MB | {peer.megabytes:,.0f} MB | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, metavar="NETWORK:SIZE:BATCH")
    parser.add_argument("--binary", type=Path, default=HERE.parent / "target/debug/cifar")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32", help="PyTorch's; bf16 if the CPU has it")
    parser.add_argument("--compile", action="store_true", help="also try torch.compile, which takes minutes a network")
    args = parser.parse_args()
    print("| | cifar | Peer | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for workload in args.workloads:
            compare_workload(workload, args, Path(directory) / "network.onnx")


if __name__ == "__main__":
    main()
