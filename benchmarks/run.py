"""Training, decoding and loading speed against plain implementations. docs/results.md has the method and the figures.

python benchmarks/run.py [--json] [--device cuda]
"""

import argparse
import gc
import json
import time
import warnings
from importlib.metadata import version
from typing import Any

import torch

from speed import decoding, loading, training, workload
from voicegraft.cli.main import describe_plainly
from voicegraft.console import say
from voicegraft.internals.torch_private import cpu_has_bf16
from voicegraft.kernels import self_check
from voicegraft.training.allocator import keep_freed_memory

PARTS = {"prime": training.prime, "drvoice": training.drvoice, "decoding": decoding.prime, "loading": loading.ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--sizes", choices=list(workload.SIZES), help="default: small on a CPU, papers on a GPU")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: bf16 where the hardware has it")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="model.compile_layers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=list(PARTS), nargs="+", default=list(PARTS))
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("this machine has no GPU")
    warnings.filterwarnings("ignore", message="`past_key_values` is deprecated")

    if not on_gpu:
        keep_freed_memory()  # as `fit` does. The baselines gain from it too
    dtype = options.dtype or ("bfloat16" if on_gpu or cpu_has_bf16() else "float32")
    sizes = options.sizes or ("papers" if on_gpu else "small")
    device = torch.empty(0, device=options.device).device
    bench = training.Bench(workload.SIZES[sizes], device, getattr(torch, dtype), options.compile, options.rounds)
    started = time.perf_counter()
    report = dict[str, Any]()
    for name in options.only:
        say(f"Timing {name}, {time.perf_counter() - started:.0f} s in.")
        report |= (part := PARTS[name](bench))
        say(describe_plainly(part))
        gc.collect()
        torch.cuda.empty_cache()
    report["paths_that_failed_their_check"] = self_check.refused
    report["settings"] = {
        "device": torch.cuda.get_device_name() if on_gpu else f"cpu, {torch.get_num_threads()} threads",
        "sizes": sizes,
        "dtype": dtype,
        "compile": options.compile,
        "seconds": time.perf_counter() - started,
    } | {package: version(package) for package in ("torch", "transformers")}
    print(json.dumps(report) if options.json else describe_plainly(report))


if __name__ == "__main__":
    main()
