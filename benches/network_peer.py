#!/usr/bin/env python3
"""The CPU baselines of compare_networks.py: one job on one ResNet. Prints its rate in images a second, as JSON.

`train` is an SGD step in eager mode, and `infer` has batch norm folded into the weights. Both use channels-last
tensors. `infer` also exports the network, which `onnx` then times in ONNX Runtime.
"""

import argparse
import json
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path

MIN_SECONDS = 1.5
MIN_CALL_COUNT = 2


def measure_rate(image_count: int, work: Callable[[], object]) -> float:
    """The median rate, after a call for warm-up."""
    work()
    seconds: list[float] = []
    while len(seconds) < MIN_CALL_COUNT or sum(seconds) < MIN_SECONDS:
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return image_count / statistics.median_low(seconds)


def measure_onnx(args: argparse.Namespace) -> float:
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    session = onnxruntime.InferenceSession(args.onnx, options)
    images = np.random.rand(args.batch_size, 3, args.size, args.size).astype(np.float32)
    return measure_rate(args.batch_size, lambda: session.run(None, {"image": images}))


def measure_torch(args: argparse.Namespace) -> float:
    import torch
    from resnets import create_network, fold_batch_norms
    from torch_peer import keep_freed_memory

    if not args.default_allocator:
        keep_freed_memory()
    torch.set_num_threads(args.threads)
    network = create_network(args.network, args.size).to(memory_format=torch.channels_last)
    images = torch.randn(args.batch_size, 3, args.size, args.size).contiguous(memory_format=torch.channels_last)
    labels, optimizer = torch.randint(10, (args.batch_size,)), torch.optim.SGD(network.parameters(), 0.01, 0.9)
    model = torch.compile(network) if args.compile else network
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=args.precision == "bf16")

    def run_step() -> None:
        with autocast:
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    if args.job == "train":
        return measure_rate(args.batch_size, run_step)
    network.eval()
    warnings.simplefilter("ignore")
    torch.onnx.export(network, (images,), args.onnx, input_names=["image"], dynamo=False)
    fold_batch_norms(network)
    with torch.no_grad(), autocast:
        return measure_rate(args.batch_size, lambda: model(images))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["train", "infer", "onnx"])
    parser.add_argument("network")
    for name in ["--size", "--batch-size", "--threads"]:
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--onnx", type=Path, help="the file that `infer` writes and `onnx` reads")
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--default-allocator", action="store_true", help="slower, but with a lower peak memory")
    args = parser.parse_args()
    print(json.dumps((measure_onnx if args.job == "onnx" else measure_torch)(args)))


if __name__ == "__main__":
    main()
