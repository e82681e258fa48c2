"""The speed of quantizing, and tokens a second with a mixture's experts on the GPU, in host memory and on disk.

    python bench/large_models.py --json large.json

It needs CUDA and transformers, and generates its files. The layers have Qwen3-30B-A3B's shapes, and there are two of
its 48. The files are in the page cache, so "disk" shows the cost of a read and not the speed of a drive.
"""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import gpuload
from gpuload.benchmarks import synthetic
from gpuload.benchmarks.results import Figures, Results
from gpuload.display import align_columns

FULL = synthetic.QWEN3_30B_A3B._replace(layers=2, vocabulary=16384)
TOY = synthetic.ModelSizes(layers=1, hidden=256, intermediate=256, vocabulary=64, experts=8, queries=64, keys=64)
FORMATS = ("Q8_0", "Q4_0", "Q4_K")
PLACES = {"gpu": {"": 0}, "host": {"": 0, "*.experts": "cpu"}, "disk": {"": 0, "*.experts": "disk"}}
ROUTED = 8  # experts for each token


def seconds_of(work: Callable[[], object], repeats: int) -> float:
    """The median, after one run that compiles and allocates."""
    times = []
    for _ in range(1 + repeats):
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def measure_quantize(toy: bool) -> Iterator[Figures]:
    """`gpuload.quantize` on values that are on the GPU already."""
    values = torch.randn((8, 256) if toy else (8192, 8192), dtype=torch.bfloat16, device="cuda")
    for format in FORMATS:
        seconds = seconds_of(functools.partial(gpuload.quantize, values, format), 1 if toy else 3)
        yield {"work": f"quantize {format}", "G values/s": values.numel() / seconds / 1e9}


def measure_load(model: synthetic.ModelSizes, folder: Path) -> Iterator[Figures]:
    """One layer of bfloat16 safetensors, loaded as it is and packed on the way."""
    synthetic.write_safetensors(model._replace(layers=1), folder / "dense", 1 << 32)
    checkpoint = gpuload.open(folder / "dense", experts="fused")
    for format in (None, *FORMATS):
        load = functools.partial(gpuload.load, checkpoint, "cuda", quantize=format, progress=False)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        nbytes = load().nbytes
        extra = torch.cuda.max_memory_reserved() - before - nbytes
        rate = checkpoint.stats.nbytes / seconds_of(load, 1) / 1e9
        yield {"work": f"load, quantize={format}", "GB/s": rate, "result MB": nbytes / 1e6, "extra MB": extra / 1e6}


@torch.inference_mode()
def measure_tokens(model: synthetic.ModelSizes, folder: Path, toy: bool) -> Iterator[Figures]:
    """A Q4_K GGUF, one token at a time with a cache, and then a prompt at once."""
    path = folder / "model.gguf"
    synthetic.write_gguf(model, path, {"attn_output": "Q8_0", "": "Q4_K"})
    prompt = torch.arange(3 if toy else 512, device="cuda")[None]
    first_logits = None
    for place, device_map in PLACES.items():
        options = {"dtype": torch.bfloat16, "num_experts_per_tok": 2 if toy else ROUTED, "progress": False}
        began = time.perf_counter()
        mixture = gpuload.from_pretrained(path, dequantize=False, device_map=device_map, **options)
        load_seconds = time.perf_counter() - began
        output = mixture(prompt[:, :1], use_cache=True)
        logits = output.logits.float()
        first_logits = logits if first_logits is None else first_logits
        step = functools.partial(mixture, prompt[:, 1:2], past_key_values=output.past_key_values)
        token_seconds = seconds_of(step, 1 if toy else 30)
        prompt_seconds = seconds_of(functools.partial(mixture, prompt, use_cache=False), 1)
        yield {
            "work": f"experts on the {place}",
            "tokens/s": 1 / token_seconds,
            "ms/layer": 1e3 * token_seconds / model.layers,
            "prompt tokens/s": prompt.numel() / prompt_seconds,
            "load s": load_seconds,
            "logits' error": ((logits - first_logits).norm() / first_logits.norm()).item(),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, help="write the results here as they come")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, which only show that it runs")
    args = parser.parse_args()
    model = TOY if args.toy else FULL
    results = Results(torch.device("cuda", 0), args.json, model=model._asdict())
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for part in measure_quantize(args.toy), measure_load(model, folder), measure_tokens(model, folder, args.toy):
            for row in part:
                figures = [f"{value:.3g} {unit}" for unit, value in row.items() if unit != "work"]
                print(*align_columns([(row["work"].ljust(22), *figures)]), flush=True)
                results.add(row | {"finished at s": time.perf_counter() - began})


if __name__ == "__main__":
    main()
