"""Check and time packed matmuls under CUDA graphs: the table's choices, and the tiles that might replace them.

python bench/matmul_sweep.py --json FILE [--seconds N] [--toy]
"""

import argparse
import functools
import itertools
import math
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

from compiling import compile_variants, describe
from gpuload.benchmarks import timing
from gpuload.benchmarks.cases import DTYPES, TYPES, make_case
from gpuload.benchmarks.results import Results
from gpuload.quant.decode import decode
from gpuload_kernels.matmul import plans
from gpuload_kernels.matmul.heuristics import choose
from gpuload_kernels.matmul.tensor_cores import Tile

DEVICE = torch.device("cuda", 0)
SQUARE = (4096, 4096)
TALL = (14336, 4096)
WIDE = (4096, 14336)
EXPERTS = (128, 768, 2048)  # as in Qwen3-30B-A3B
TOKENS = (1, 8, 32, 64)
COMPILING_SHARE = 0.5  # of the time
MOST_ERROR = 1.5  # times the dense matmul's


class Variant(NamedTuple):
    type: str
    way: object  # a choice, "auto" for the table's, "dense" or "decode first"
    tokens: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...] = (SQUARE, TALL)
    dtype: str = "bfloat16"


def tiles(name, tokens, settings, shapes=(SQUARE, TALL)):
    """Variants for tiles of so many tokens. A setting is the rest of a `Tile`."""
    counts = {8: (1, 8), 16: (16,), 32: (32, 64), 64: (64,)}[tokens]
    return [Variant(name, Tile(tokens, *setting), counts, shapes) for setting in settings]


def variants():
    """All that the sweep tries, the most wanted first."""
    feeds = [(False, 1), (True, 1), (False, 2), (False, 3), (True, 2)]  # whether x is direct, and the stages

    def settings(sizes, some_feeds=feeds):
        return [(*size, *feed) for size in sizes for feed in some_feeds]

    found = [Variant("Q4_K", "dense", (1, 2, 8, 16, 32, 64), (SQUARE, TALL, WIDE))]
    found += [Variant("Q4_K", "auto", (1, 2, 8, 16, 32, 64), (SQUARE, TALL, WIDE))]
    found += [Variant(name, "auto", TOKENS) for name in ("Q4_0", "Q6_K", "Q8_0", "AWQ4", "GPTQ4", "FP8")]
    found += [Variant("Q4_K", "decode first", (1, 64)), Variant("Q4_K", "cuda cores", (1, 2))]
    found += tiles("Q4_K", 8, settings([(16, 4), (16, 8), (32, 4), (32, 8), (16, 2)]))
    found += tiles("Q4_K", 32, settings([(32, 4), (32, 2), (64, 2), (64, 4), (32, 8), (16, 4)], feeds[:3]))
    found += [Variant("Q4_K", way, (8, 64, 1024), (EXPERTS,)) for way in ("dense", "auto")]
    found += [Variant(name, "auto", (1, 8), (SQUARE,)) for name in TYPES]
    found += [Variant("Q4_K", way, (1, 32), (SQUARE,), "float16") for way in ("dense", "auto")]
    for name in "Q6_K", "Q8_0", "Q4_0", "FP8":
        found += tiles(name, 8, settings([(16, 4), (16, 8)], feeds[:4]))
    found += tiles("AWQ4", 8, settings([(32, 4), (32, 8), (64, 4), (64, 8)], feeds[:2]))
    found += tiles("GPTQ4", 8, settings([(16, 4), (16, 8), (32, 4), (32, 8)], feeds[:2]))
    found += tiles("Q4_K", 16, settings([(16, 4), (32, 4), (32, 8)], feeds[:3]))
    found += tiles("Q4_K", 64, settings([(32, 2), (32, 4)], feeds[:3]))
    found += tiles("Q4_K", 8, settings([(16, 4), (16, 8), (32, 8)], feeds[:4]), (WIDE,))
    for name in "Q3_K", "IQ4_XS", "IQ2_XS", "MXFP4", "Q5_0":
        found += [Variant(name, "cuda cores", (1, 2)), Variant(name, "decode first", (1, 64))]
        found += tiles(name, 8, [(16, 4), (16, 8), (16, 4, True)])
        found += tiles(name, 32, [(16, 4), (32, 4)])
    for name in "Q6_K", "Q8_0", "FP8":
        found += tiles(name, 32, settings([(32, 4), (32, 2)], feeds[:3]))
    found += [Variant("GPTQ4_ACT", way, (1, 32)) for way in ("auto", "decode first")]
    return found


def toy_variants():
    shapes = ((32, 256),)
    found = [Variant("Q4_K", way, (1, 9), shapes) for way in ("dense", "auto", "decode first")]
    found += [Variant("Q4_K", "auto", (5,), ((3, 16, 256),)), Variant("AWQ4", "auto", (2,), shapes)]
    return found + tiles("Q4_K", 8, [(16, 2, True, 2), (16, 3)], shapes)  # three warps cannot compile


@functools.cache
def weight_of(name, shape):
    return make_case(name, (math.prod(shape[:-1]), shape[-1]), DEVICE)


@functools.cache
def operands(name, shape, tokens, dtype):
    """The tokens, where each expert's end, the float64 result, and the norm of the dense matmul's error."""
    generator = torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, shape[-1], generator=generator).to(DEVICE, DTYPES[dtype])
    matrices = weight_of(name, shape).reference.view(-1, *shape[-2:])
    counts = torch.randint(len(matrices), (tokens,), generator=generator).bincount(minlength=len(matrices))
    pairs = [(own, matrix) for own, matrix in zip(x.split(counts.tolist()), matrices, strict=True) if len(own)]
    exact = torch.cat([own.double() @ matrix.double().T for own, matrix in pairs])
    dense = torch.cat([own.double() @ matrix.to(x.dtype).double().T for own, matrix in pairs]).to(x.dtype)
    ends = counts.cumsum(0).to(DEVICE, torch.int32) if len(shape) == 3 else None
    return x, ends, exact, float((dense - exact).norm())


@functools.cache
def copies_of(name, shape, dense_dtype):
    """Enough copies of the weight's parts to outsize the cache. With a dtype, the one part is the dense weight."""
    case = weight_of(name, shape)
    parts = {"dense": case.reference.view(shape).to(dense_dtype)} if dense_dtype else case.parts
    count = timing.copies_to_outsize_cache(sum(part.nbytes for part in parts.values()), DEVICE)
    count = min(count, 2) if math.prod(shape) < 1 << 20 else count  # a trial's weight is not timed in earnest
    return [{key: part.clone() for key, part in parts.items()} for _ in range(count)]


def matmul(variant, shape, parts, x, ends):
    format = weight_of(variant.type, shape).format
    if variant.way == "dense":
        return F.linear(x, parts["dense"]) if ends is None else F.grouped_mm(x, parts["dense"].mT, offs=ends)
    if variant.way != "decode first":
        by_role = {part.role: parts[part.name] for part in format.parts} or {"codes": parts["blocks"]}
        result = plans.multiply(format.scheme or format.name, shape, by_role, x, None, ends, variant.way)
        if result is not None:
            return result
    dense = x.new_empty(shape)
    decode(format, parts, dense, "triton")
    return F.linear(x, dense)


def check_and_time(variant, shape, tokens, in_graph):
    x, ends, exact, dense_error = operands(variant.type, shape, tokens, variant.dtype)
    copies = copies_of(variant.type, shape, x.dtype if variant.way == "dense" else None)
    error = float((matmul(variant, shape, copies[0], x, ends) - exact).norm()) / dense_error
    turns = itertools.cycle(copies)

    def call():
        matmul(variant, shape, next(turns), x, ends)

    timed = timing.measure_in_graph(call, len(copies), DEVICE) if in_graph else timing.measure(call, DEVICE, seconds=0)
    return {"error": round(error, 3), "us": round(timed.median * 1e6, 2), "us_high": round(timed.high * 1e6, 2)}


def choose_for_rows(rows, problem, gpu):
    return choose(problem._replace(rows=rows), gpu)


def run_small(variant):
    """Compile a variant, by running it on a weight of few rows."""
    for shape, tokens in itertools.product(variant.shapes, variant.tokens):
        small = (*shape[:-2], min(shape[-2], 16 if len(shape) == 3 else 64), shape[-1])
        x = torch.ones(tokens, shape[-1], dtype=DTYPES[variant.dtype], device=DEVICE)
        ends = torch.full(shape[:1], tokens, dtype=torch.int32, device=DEVICE) if len(shape) == 3 else None
        plans._plan.cache_clear()
        with mock.patch.object(plans, "choose", functools.partial(choose_for_rows, shape[-2])):
            matmul(variant, small, weight_of(variant.type, small).parts, x, ends)


def make_weights(wanted, deadline):
    for variant in wanted:
        for shape in variant.shapes:
            if time.monotonic() < deadline:
                weight_of(variant.type, shape)


def summarize(rows):
    """For each type, shape and number of tokens: dense, the table's choice, and the best way."""
    timed = [row for row in rows if "us" in row]
    dense = {(row["shape"], row["tokens"], row["dtype"]): row["us"] for row in timed if row["way"] == "dense"}
    cases = {}
    for row in timed:
        if row["way"] != "dense":
            cases.setdefault((row["type"], row["shape"], row["tokens"], row["dtype"]), []).append(row)
    for (name, *case), ways in cases.items():
        best = min(ways, key=lambda row: row["us"])
        table = next((row["us"] for row in ways if row["way"] == "auto"), None)
        print(name, *case, f"dense {dense.get(tuple(case))} µs, table {table}, best {best['us']}: {best['way']}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here as they come")
    parser.add_argument("--seconds", type=float, default=100, help="stop after so long (default: %(default)s)")
    parser.add_argument("--toy", action="store_true", help="tiny weights and no graphs, for the software driver")
    args = parser.parse_args(argv)

    started = time.monotonic() - time.process_time()  # importing torch counts too
    wanted = toy_variants() if args.toy else variants()
    deadline = started + args.seconds * COMPILING_SHARE
    packed = [variant for variant in wanted if variant.way != "dense"]
    obstacles = compile_variants(run_small, packed, deadline, lambda: make_weights(wanted, deadline))
    results = Results(DEVICE, args.json, compiled_after=time.monotonic() - started)
    rows = results.rows

    in_graph = not args.toy
    for variant in wanted:
        if time.monotonic() > started + args.seconds - 2:
            break
        for shape, tokens in itertools.product(variant.shapes, variant.tokens):
            row = {"type": variant.type, "way": str(variant.way), "dtype": variant.dtype}
            row |= {"shape": shape, "tokens": tokens}
            rows.append(row)
            if obstacle := obstacles.get(variant):
                row["failed"] = obstacle
                break
            try:
                row |= check_and_time(variant, shape, tokens, in_graph)
            except Exception as error:
                row["failed"] = describe(error)
                if in_graph and not any("us" in other for other in rows):  # if graphs are at fault, do without
                    in_graph = False
        results.facts["in_graph"] = in_graph
        results.save()
        torch.cuda.empty_cache()

    summarize(rows)
    wrong = [row for row in rows if not args.toy and not row.get("error", 0) <= MOST_ERROR]
    failed = [row for row in rows if "failed" in row]
    print(f"{len(rows)} rows: {len(wrong)} with too large an error, and {len(failed)} that failed or did not compile")
    return 1 if wrong else 0


if __name__ == "__main__":
    raise SystemExit(main())
