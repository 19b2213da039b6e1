"""Times whole processes, and prints results as rows of a Markdown table."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent


@dataclass
class Finished:
    seconds: float
    megabytes: float
    stdout: str

    @property
    def result(self) -> Any:
        return json.loads(self.stdout.splitlines()[-1])


def run(*command: object, env: Mapping[str, str] | None = None) -> Finished:
    """Times a whole process and takes its peak memory."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), env={**os.environ, **(env or {})}, stdout=subprocess.PIPE)
    assert process.stdout is not None
    stdout = process.stdout.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"failed: {command}")
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Finished(time.perf_counter() - start, megabytes, stdout)


def median_run(*command: object, repeats: int) -> Finished:
    return sorted((run(*command) for _ in range(repeats)), key=lambda finished: finished.seconds)[repeats // 2]


def python(script: str, *arguments: object, env: Mapping[str, str] | None = None) -> Finished:
    return run(sys.executable, HERE / script, *arguments, env=env)


def rates(name: str, ours: float, peer: float) -> None:
    print(f"| {name} | {ours:,.0f} images/s | {peer:,.0f} images/s | {ours / peer:.2f}x |", flush=True)


def times(name: str, ours: float, peer: float) -> None:
    print(f"| {name} | {ours:.3g} s | {peer:.3g} s | {peer / ours:.2f}x |", flush=True)


def note(name: str, text: str) -> None:
    print(f"| {name} | {text} | | |", flush=True)


def cost(name: str, finished: Finished, *more: str) -> None:
    seconds = f"{1000 * finished.seconds:.3g} ms" if finished.seconds < 1 else f"{finished.seconds:.4g} s"
    note(name, ", ".join([seconds, f"{finished.megabytes:.0f} MB", *more]))
