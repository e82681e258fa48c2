"""Rank tiles and warp counts for the decoding kernels, in bfloat16, against a copy of the device's memory.

python bench/dequant_sweep.py --json FILE [--seconds N] [--toy]
"""

import argparse
import dataclasses
import functools
import itertools
import time
from typing import NamedTuple
from unittest import mock

import torch

from compiling import compile_variants, describe
from gpuload.benchmarks.cases import TYPES, make_case
from gpuload.benchmarks.dequant import check_and_time
from gpuload.cli import options, output
from gpuload.formats import DECODABLE
from gpuload.quant.decode import decode
from gpuload.runtime.devices import resolve_device
from gpuload_kernels import blocks, scaled

SHAPE = (8192, 4096)
SMALL_SHAPE = (256, 256)
COMPILING_SHARE = 0.55  # of the time
SECONDS_EACH = 0.005


class Variant(NamedTuple):
    type: str
    tile: tuple[int, ...] = ()  # the rows of a GGUF kernel, or a scaled kernel's rows and columns; () is the default
    warps: int = 0


def variants():
    """All that the sweep tries, the most wanted first."""
    found = [Variant(name) for name in TYPES]
    for name in "AWQ4", "GPTQ4":
        tiles = [(32, 128), (64, 64), (32, 64), (64, 128), (128, 64), (32, 256)]
        found += [Variant(name, tile, warps) for tile, warps in itertools.product(tiles, (4, 8))]
    # One of each way to read: by 2 bytes, by 4, from two fields, by single bytes, and through a codebook.
    for name in "Q4_0", "Q4_K", "Q6_K", "MXFP4", "IQ3_S":
        found += [Variant(name, (32 * warps * each,), warps) for warps, each in itertools.product((4, 8), (1, 2, 4, 8))]
    for name in "FP8", "INT4", "HF_NVFP4", "NF4":
        found += [Variant(name, tile, 4) for tile in [(8, 256), (4, 512), (8, 512), (4, 1024), (32, 256)]]
    return found


def run(variant, format, parts, out):
    if not variant.tile:
        decode(format, parts, out, "triton")
    elif variant.type in DECODABLE:
        blocks.launch(format.name, parts["blocks"], out, *variant.tile, variant.warps)
    else:
        tile_n, tile_k = variant.tile
        constants = dataclasses.replace(scaled.constants_of(format.scheme), tile_n=tile_n, tile_k=tile_k)
        with mock.patch.multiple(scaled, constants_of=lambda _: constants, warps_for=lambda *_: variant.warps):
            decode(format, parts, out, "triton")


def run_small(variant):
    case = make_case(variant.type, SMALL_SHAPE, resolve_device("cuda"))
    run(variant, case.format, case.parts, torch.empty_like(case.reference, dtype=torch.bfloat16))


def main(argv=None):
    """Returns 1 if any variant gave a wrong result."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_json(parser)
    parser.add_argument("--seconds", type=float, default=26, help="stop after so long (default: %(default)s)")
    parser.add_argument("--toy", action="store_true", help="a few tiny weights; it also runs on Triton's interpreter")
    args = parser.parse_args(argv)

    started = time.monotonic()
    device = resolve_device(None if args.toy else "cuda")
    wanted = [Variant("Q4_0"), Variant("Q4_0", (2048,), 8), Variant("FP8", (32, 256), 4)] if args.toy else variants()
    case_of = functools.cache(lambda name: make_case(name, SMALL_SHAPE if args.toy else SHAPE, device))
    obstacles = {}
    if device.type == "cuda":
        deadline = started + args.seconds * COMPILING_SHARE
        obstacles = compile_variants(run_small, wanted, deadline, lambda: [case_of(each.type) for each in wanted])

    results = output.begin_kernel_results(
        device, "triton" if device.type == "cuda" else "triton, interpreted", args.json
    )
    for variant in wanted:
        if time.monotonic() > started + args.seconds and not args.toy:
            break
        row = variant._asdict()
        if obstacle := obstacles.get(variant):
            row["failed"] = obstacle
        else:
            try:
                row |= check_and_time(
                    case_of(variant.type), torch.bfloat16, functools.partial(run, variant), SECONDS_EACH
                )
            except Exception as error:
                row["failed"] = describe(error)
        results.add(row)
        copy_gbps = results.facts["ceilings_gbps"]["copy"]
        result = f"{row['gbps'] / copy_gbps:.0%} of a copy" if "gbps" in row else row.get("failed", "WRONG")
        print(variant.type, variant.tile or "default", variant.warps or "", result, flush=True)
    return 0 if all(row.get("exact", True) for row in results.rows) else 1


if __name__ == "__main__":
    raise SystemExit(main())
