#!/usr/bin/env python3
"""PyTorch's step and inference rates on a GPU, in every mode that is commonly used for speed.

    gpu_peer.py airbench:1000 airbench:2000 resnet18:128

Each workload is a network and a batch size, in f16 autocast with channels-last tensors and cuDNN's autotuner.
The modes are eager and `torch.compile`, each also with the whole step captured in a CUDA graph. The rates
leave out augmentation and uploads. Workloads compile in parallel, and are timed one at a time. Prints JSON.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from threading import Barrier

import torch
import torch.nn.functional as F
from resnets import create_network
from torch_peer import Trainer

# Calls between synchronisations, as in `cifar bench`.
CALLS_PER_TIMING = 8
INFERENCE_BATCH_SIZE = 2048

Work = Callable[[], object]


def create_work(workload: str, device: str, is_compiled: bool) -> dict[str, tuple[int, Work]]:
    """A training step and an inference call, each with its number of images."""
    name, batch_size = workload.split(":")[0], int(workload.split(":")[1])
    inference_size = INFERENCE_BATCH_SIZE if device == "cuda" else batch_size
    images, sample = (
        torch.randn(count, 3, 32, 32, device=device).contiguous(memory_format=torch.channels_last)
        for count in (batch_size, inference_size)
    )
    labels = torch.randint(10, (batch_size,), device=device)
    rates = {"muon_lr": 0.24, "bias_lr": 0.053, "head_lr": 0.67}
    precision = "f16" if device == "cuda" else "f32"
    settings = {"widths": [64, 256, 256], "batch": batch_size, "device": device, "precision": precision}
    trainer = Trainer(argparse.Namespace(**rates, **settings, compile=False))
    if name == "resnet18":
        trainer.net = create_network(name, 32).to(device, memory_format=torch.channels_last)
        trainer.sgd = torch.optim.SGD(trainer.net.parameters(), 0.01, 0.9, weight_decay=5e-4, fused=True)
    trainer.call = torch.compile(trainer.net, dynamic=False) if is_compiled else trainer.net

    def run_step() -> None:
        if not trainer.net.training:
            trainer.net.train()
        if name == "resnet18":
            F.cross_entropy(trainer.logits(images), labels).backward()
            trainer.sgd.step()
            trainer.sgd.zero_grad()
        else:
            trainer.step(images, labels, 0.5)

    def run_inference() -> None:
        if trainer.net.training:
            trainer.net.eval()
        with torch.no_grad():
            trainer.logits(sample)

    return {"train": (batch_size, run_step), "infer": (inference_size, run_inference)}


def capture_graph(work: Work) -> Work:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay


def measure_rate(image_count: int, work: Work, device: str) -> float:
    """Median images a second, after one timing for warm-up."""
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(CALLS_PER_TIMING):
            work()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append((time.perf_counter() - start) / CALLS_PER_TIMING)
    return image_count / statistics.median(seconds[1:])


def measure_workload(
    workload: str, device: str, barrier: Barrier, lock: AbstractContextManager[object]
) -> dict[str, dict[str, float]]:
    torch.backends.cudnn.benchmark = True
    results: dict[str, dict[str, float]] = {"train": {}, "infer": {}}
    try:
        for mode in ["eager", "compiled"] if device == "cuda" else ["eager"]:
            jobs = create_work(workload, device, mode == "compiled")
            # cuDNN's autotuner first runs in eager mode, with the GPU to itself.
            for _, work in jobs.values() if mode == "compiled" else []:
                work()
            barrier.wait()
            with lock:
                for job, (image_count, work) in jobs.items():
                    results[job][mode] = measure_rate(image_count, work, device)
                    if device == "cuda":
                        results[job][f"{mode}, CUDA graph"] = measure_rate(image_count, capture_graph(work), device)
            barrier.wait()
    except BaseException:
        barrier.abort()
        raise
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", metavar="NETWORK:BATCH")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    args = parser.parse_args()
    context, count = multiprocessing.get_context("spawn"), len(args.workloads)
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        shared = args.device, manager.Barrier(count), manager.Lock()
        futures = {workload: pool.submit(measure_workload, workload, *shared) for workload in args.workloads}
        print(json.dumps({workload: future.result() for workload, future in futures.items()}))


if __name__ == "__main__":
    main()
