"""Collect all the GPU evidence in under 8 minutes, offline, from a plain checkout.

    python bench/gpu_check.py --out DIR [--wheels wheels] [--only STEP ...] [--toy]

Each step is a process with a share of the time, and passes what it does not use to the next. Its log and its JSON are
saved as it goes, so a step that fails or runs out of time costs only its own remaining results.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTEST = "-m pytest -q -p no:cacheprovider --continue-on-collection-errors"

# Name: share of the time, then Python's arguments in earnest and at toy size. The most wanted come first.
STEPS = {
    "demo": (1, "-m gpuload demo --device cuda --backend triton", "-m gpuload demo --device cpu"),
    "dequant": (
        2,
        "-m gpuload bench dequant --device cuda --sizes 8192x8192 --json {json}",
        "-m gpuload bench dequant --device cpu --types Q4_0 AWQ4 --sizes 256x256 --json {json}",
    ),
    "matmul": (
        2,
        "-m gpuload bench matmul --device cuda --sizes 4096x4096 14336x4096 --json {json}",
        "-m gpuload bench matmul --device cpu --types Q4_K --sizes 256x256 --json {json}",
    ),
    "tests": (6, f"{PYTEST} -m cuda", f"{PYTEST} tests/transfer/test_lanes.py -k complete"),
    "load": (
        8,
        "bench/load_peers.py --device cuda --repeats 1 --json {json} {prefetch}",
        "bench/load_peers.py --device cpu --repeats 1 --gb 0.002 --models dense --json {json}",
    ),
    "packed_model": (3, "bench/packed_model.py --json {json}", "bench/packed_model.py --toy --json {json}"),
    "nccl": (2, "-m torch.distributed.run --standalone --nproc-per-node=2 bench/replicas.py --json {json}", None),
    "dequant_peers": (2, "bench/dequant_peers.py --json {json}", "bench/dequant_peers.py --toy --json {json}"),
    "dequant_sweep": (2, "bench/dequant_sweep.py --json {json}", "bench/dequant_sweep.py --toy --json {json}"),
    "sanitizer": (2, f"{PYTEST} -m cuda tests/kernels -k 'not torch'", None),
}


def unpack(wheels, scratch):
    """The folder to import from, and another for safetensors 0.9, which must not replace the installed one."""
    for wheel in sorted(wheels.glob("*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                member.filename = re.sub(r"^[^/]+\.data/(purelib|platlib)/(?=.)", "", member.filename)
                archive.extract(member, scratch / ("prefetch" if wheel.name.startswith("safetensors-") else "packages"))
    return scratch / "packages", scratch / "prefetch"


def gpu_count():
    import torch  # only now, since it takes seconds

    return torch.cuda.device_count()


def run(command, environment, log, seconds):
    with log.open("w") as stream:
        options = {"cwd": ROOT, "env": environment, "stdout": stream, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, start_new_session=True, **options)
        try:
            return "passed" if process.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", metavar="DIR", help="from `make wheels`")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS), metavar="STEP", help=", ".join(STEPS))
    parser.add_argument("--seconds", type=float, default=465, help="for all steps together (default: %(default)s)")
    parser.add_argument("--toy", action="store_true", help="tiny sizes on the CPU, to check this script")
    args = parser.parse_args()
    out, deadline, summary = args.out.resolve(), time.monotonic() + args.seconds, {}
    out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as scratch:
        packages, prefetch = unpack(args.wheels, Path(scratch))
        paths = [ROOT / "src", ROOT / "kernels", packages, *filter(None, [os.environ.get("PYTHONPATH")])]
        base = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1", "TMPDIR": scratch}
        for index, name in enumerate(args.only):
            share, earnest, toy = STEPS[name]
            arguments, prefix, environment = toy if args.toy else earnest, [], base
            if name == "sanitizer":
                # Within torch's cached blocks, an overrun would go unseen.
                prefix = [shutil.which("compute-sanitizer"), "--error-exitcode=1"]
                environment = base | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            start = time.monotonic()
            if arguments is None or None in prefix or (name == "nccl" and gpu_count() < 2):
                status = "skipped"
            else:
                fields = {
                    "json": out / f"{name}.json",
                    "prefetch": f"--prefetch={prefetch}" if prefetch.is_dir() else "",
                }
                words = filter(None, (word.format(**fields) for word in shlex.split(arguments)))
                seconds = (deadline - start) * share / sum(STEPS[later][0] for later in args.only[index:])
                status = run([*prefix, sys.executable, *words], environment, out / f"{name}.log", seconds)
            summary[name] = {"status": status, "seconds": round(time.monotonic() - start, 1)}
            (out / "summary.json").write_text(json.dumps({"toy": args.toy, "steps": summary}, indent=1) + "\n")
            print(f"{name}: {status} in {summary[name]['seconds']} s", flush=True)
    return int(any(step["status"] not in ("passed", "skipped") for step in summary.values()))


if __name__ == "__main__":
    raise SystemExit(main())
