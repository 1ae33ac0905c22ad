"""Separate pieces of work on a CPU, each on cores of its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")


def map_on_cores(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Shares torch's threads out among the items, which is quicker than to split each small operator among them.

    `function` must be thread-safe. It gets the caller's settings for gradients and autocast.
    """
    threads = torch.get_num_threads()
    workers = min(threads, len(items))
    if workers < 2:
        return list(map(function, items))
    has_gradients = torch.is_grad_enabled()
    autocast_dtype = torch.get_autocast_dtype("cpu")
    has_autocast = torch.is_autocast_enabled("cpu")

    def run(item: T) -> R:
        with torch.set_grad_enabled(has_gradients), torch.autocast("cpu", autocast_dtype, has_autocast):
            return function(item)

    torch.set_num_threads(threads // workers)  # which a new thread takes over
    try:
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(run, items))
    finally:
        torch.set_num_threads(threads)
