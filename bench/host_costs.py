"""What the host spends, whatever the device: headers, planning, staging, growth and memory. Needs no GPU."""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import gguf
import torch

import gpuload
from gpuload.cli import bench_load, synthetic, trial
from gpuload.transfer.lane import Lane

# VmHWM is a process's own, so each memory figure takes a fresh one.
MEMORY = """
import sys, gpuload
from gpuload.cli.trial import resident_bytes
before, held = resident_bytes("VmRSS"), 0
if sys.argv[1] == "load":
    held = gpuload.load(sys.argv[2], "cpu").nbytes
else:
    for _, tensor in gpuload.stream(sys.argv[2], "cpu"):
        held = max(held, tensor.nbytes)
        del tensor
print((resident_bytes("VmHWM") - before - held) >> 20)
"""


def seconds(call, repeats=3):
    taken = []
    for _ in range(repeats):
        gc.collect()
        start = time.perf_counter()
        result = call()
        taken.append(time.perf_counter() - start)
        del result
    return statistics.median(taken)


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True).stdout


def vocabulary(folder, tokens):
    path = folder / "vocabulary.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{n}" for n in range(tokens)])
    writer.add_token_merges([f"tok en{n}" for n in range(tokens)])
    writer.add_token_types([1] * tokens)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    ours, theirs = seconds(lambda: gpuload.open(path)), seconds(lambda: gguf.GGUFReader(path), 1)
    inspect = seconds(lambda: python("-m", "gpuload", "inspect", path))
    return {"tokens": tokens, "open_s": ours, "gguf_reader_s": theirs, "ratio": theirs / ours, "inspect_s": inspect}


def many_tensors(folder, count):
    path = folder / f"{count}"
    synthetic.write_safetensors(synthetic.Model(max(count // 393, 1), 8, 8, 8, experts=128), path, 1 << 40)
    checkpoint, count = gpuload.open(path), len(gpuload.open(path, names="stored"))
    with mock.patch.object(Lane, "run", lambda *_: None):
        plan = seconds(lambda: gpuload.load(checkpoint, "cpu"))
    costs = {
        "open": seconds(lambda: gpuload.open(path)),
        "plan": plan,
        "load": seconds(lambda: gpuload.load(path, "cpu")),
    }
    return {"tensors": count} | {f"{name}_us_per_tensor": 1e6 * taken / count for name, taken in costs.items()}


def many_bytes(folder, model, gigabytes):
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = bench_load.generate(model, gigabytes, Path(scratch))
        checkpoint, chunks = gpuload.open(path), []
        files = sorted({piece.file.path for tensor in checkpoint.values() for piece in tensor.pieces})
        nbytes, cpu = checkpoint.stats.nbytes, torch.device("cpu")
        result = {"model": model, "gb": nbytes / 1e9}
        trial.set_cache(files, warm=True)
        taken = [trial.timed(lambda: gpuload.load(path, "cpu"), cpu, int(gigabytes * 1e9))[0] for _ in range(3)]
        result["load_s_per_gb"] = statistics.median(taken) / result["gb"]
        result |= {f"{way}_extra_mib": int(python("-c", MEMORY, way, path)) for way in ("load", "stream")}

        # The host half of a CUDA load: every chunk is planned and read into its lane's buffer, and goes no further.
        with mock.patch.object(
            Lane, "run", lambda lane, chunk, direct, _: lane._read(chunk, direct, lane._host(False)) is None
        ):
            result["to_staging_gbps"] = nbytes / 1e9 / seconds(lambda: gpuload.load(checkpoint, "cpu"))
        result["plain_reads_gbps"] = nbytes / 1e9 / seconds(trial.plain_reads(path, files, cpu))
        with (
            mock.patch.object(
                Lane, "run", lambda lane, chunk, *_: chunks.append(lane._read(chunk, False, lane._host(False)))
            ),
            mock.patch("os.preadv", lambda _, buffers, *__: sum(map(len, buffers))),
        ):
            result["python_us_per_chunk"] = (
                1e6 * seconds(lambda: gpuload.load(checkpoint, "cpu"), 3) / (len(chunks) / 3)
            )
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    scale = parser.parse_args().scale
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for measure, *arguments in (
            (vocabulary, int(150_000 * scale)),
            *((many_tensors, int(count * scale)) for count in (20_000, 200_000)),
            *(
                (many_bytes, model, gigabytes * scale)
                for model, gigabytes in (("dense", 0.6), ("dense", 6), ("moe", 2))
            ),
        ):
            result = measure(folder, *arguments)
            print(
                json.dumps({key: round(v, 3) if isinstance(v, float) else v for key, v in result.items()}), flush=True
            )


if __name__ == "__main__":
    main()
