"""Compiling a sweep's variants on all cores. They reach the process that times them through Triton's cache on disk."""

import multiprocessing
import os
import time

import torch


def describe(error):
    """An error in one line. Triton puts the cause last, after the kernel's source."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def _try(run, variant):
    torch.set_num_threads(1)
    try:
        run(variant)
        torch.cuda.synchronize()
    except torch.AcceleratorError as error:  # a fault has cost this process its context, so the pool must replace it
        print(variant, describe(error), flush=True)
        os._exit(1)
    except Exception as error:
        return describe(error)
    return None


def compile_variants(run, variants, deadline, meanwhile):
    """Call `run` on each variant in other processes, so that one which faults costs only itself.

    Returns why each variant cannot be timed, or None if it can. `deadline` is a `time.monotonic()`.
    This process calls `meanwhile()` while it waits.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gpuload.benchmarks.cases", "gpuload_kernels.matmul.plans"])
    with context.Pool(max(1, len(os.sched_getaffinity(0)) - 1)) as pool:
        trials = {variant: pool.apply_async(_try, (run, variant)) for variant in variants}
        meanwhile()
        for trial in trials.values():
            trial.wait(max(0, deadline - time.monotonic()))
        return {variant: trial.get() if trial.ready() else "not compiled" for variant, trial in trials.items()}
