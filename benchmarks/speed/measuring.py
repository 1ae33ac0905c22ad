"""Time, memory and the machine's own rate of matrix products."""

import ctypes
import gc
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

CPU_PRODUCTS = [(1024, 60), (2048, 10)]  # sizes, and how often
GPU_PRODUCTS = [(4096, 400), (8192, 50)]


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(work: Callable[[], Any], device: torch.device) -> float:
    started = now(device)
    work()
    return now(device) - started


def alternate(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of what each returns. They take turns, so that a slow spell of the machine meets them all."""
    times = [{name: timed() for name, timed in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in contenders}


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s: the best of several large square products, each kept up for a while."""
    rates = []
    for size, repeats in GPU_PRODUCTS if device.type == "cuda" else CPU_PRODUCTS:
        one, other, out = torch.randn(3, size, size, device=device).to(dtype)
        for right in (other, other.T):
            torch.mm(one, right, out=out)
            started = now(device)
            for _ in range(repeats):
                torch.mm(one, right, out=out)
            rates.append(2 * size**3 * repeats / (now(device) - started))
    return max(rates)


def extra_gigabytes(work: Callable[[], Any], device: torch.device) -> float:
    """The peak while `work` runs, above what was held before."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e9
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Linux then restarts the peak from the present size
    before = _peak_resident_bytes()
    work()
    return (_peak_resident_bytes() - before) / 1e9


def _peak_resident_bytes() -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])
