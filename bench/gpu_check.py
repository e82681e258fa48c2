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
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PYTEST = "-m pytest -q --tb=short -p no:cacheprovider --continue-on-collection-errors"
CUDA_TESTS = f"{PYTEST} -m 'cuda and not slow'"
# An offline machine may be unable to resolve its own name.
TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
GRACE_SECONDS = 4  # between interrupting a step and killing it


class Step(NamedTuple):
    """In the arguments, {json} stands for the step's file of results, and {prefetch} for that flag of load_peers.py."""

    share: int  # of the time, against the shares of the steps that are still to come
    arguments: str  # Python's
    toy_arguments: str | None = None  # the same under --toy; None skips the step
    gpus: int = 1
    sanitized: bool = False  # whether it runs under compute-sanitizer


# The most wanted come first.
STEPS = {
    "demo": Step(2, "-m gpuload demo --device cuda --backend triton", "-m gpuload demo --device cpu"),
    "dequant": Step(
        3,
        "-m gpuload bench dequant --device cuda --sizes 8192x8192 --json {json}",
        "-m gpuload bench dequant --device cpu --types Q4_0 AWQ4 --sizes 256x256 --json {json}",
    ),
    "matmul": Step(
        2,
        "-m gpuload bench matmul --device cuda --sizes 4096x4096 14336x4096 --json {json}",
        "-m gpuload bench matmul --device cpu --types Q4_K --sizes 256x256 --json {json}",
    ),
    "tests": Step(6, CUDA_TESTS, f"{PYTEST} tests/benchmarks/test_timing.py -k quartiles"),
    "load": Step(
        8,
        "bench/load_peers.py --device cuda --repeats 1 --json {json} {prefetch}",
        "bench/load_peers.py --device cpu --repeats 1 --gb 0.002 --models dense --json {json}",
    ),
    "packed_model": Step(3, "bench/packed_model.py --json {json}", "bench/packed_model.py --toy --json {json}"),
    "nccl": Step(2, TORCHRUN + " bench/replicas.py --gb 0.5 --json {json}", gpus=2),
    "dequant_peers": Step(2, "bench/dequant_peers.py --json {json}", "bench/dequant_peers.py --toy --json {json}"),
    "dequant_sweep": Step(2, "bench/dequant_sweep.py --json {json}", "bench/dequant_sweep.py --toy --json {json}"),
    "sanitizer": Step(2, f"{CUDA_TESTS} tests/kernels -k 'not torch'", sanitized=True),
}


class Machine(NamedTuple):
    """What the steps have to run with."""

    toy: bool
    gpus: int
    sanitizer: str | None  # the path of compute-sanitizer
    prefetch: Path  # the folder of safetensors 0.9, if that exists
    environment: dict[str, str]


def prepare(toy, wheels, scratch):
    """Unpack the wheels into `scratch`, and see what this machine has."""
    packages = scratch / "packages"
    prefetch = scratch / "prefetch"  # apart, as safetensors 0.9 must not replace the installed one
    for wheel in sorted(wheels.glob("*.whl")):
        if not suits_this_python(wheel.name):
            print(f"left out {wheel.name}: it was built for another Python", flush=True)
        elif wheel.name.startswith("safetensors-"):
            unpack(wheel, prefetch)
        else:
            unpack(wheel, packages)

    python_path = [str(ROOT / "src"), str(ROOT / "kernels"), str(packages), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(scratch),  # so that the models of a step that was killed are removed too
    }
    if not toy:
        environment["TRITON_INTERPRET"] = "0"
    gpus = 0 if toy else count_gpus(environment)
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    return Machine(toy, gpus, sanitizer, prefetch, environment)


def suits_this_python(wheel_name):
    """A wheel with compiled code for another version would hide a working package, and then fail to import."""
    *_, abi, _platform = wheel_name.split("-")
    return abi in ("none", "abi3", f"cp{sys.version_info.major}{sys.version_info.minor}")


def unpack(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            # pip would move what lies under NAME.data/purelib or platlib to the top.
            member.filename = re.sub(r"^[^/]+\.data/(purelib|platlib)/(?=.)", "", member.filename)
            archive.extract(member, folder)


def count_gpus(environment):
    """The first import from a cold disk is slow. This takes it upon itself, so that it is not the first step's."""
    program = "import torch, gpuload.cli.demo; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    process = subprocess.run([sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        sys.exit("gpuload cannot be imported. `make wheels` fetches what an offline machine may lack.")
    return int(process.stdout.split()[-1])


def obstacle(step, machine):
    """Why the step cannot run, or None if it can."""
    if machine.toy:
        return None if step.toy_arguments else "it has no toy size"
    if machine.gpus < step.gpus:
        return f"it needs {step.gpus} GPUs"
    if step.sanitized and machine.sanitizer is None:
        return "compute-sanitizer is not on the path"
    return None


def run_step(name, machine, out, seconds):
    """Returns "passed", "failed" or "out of time"."""
    step = STEPS[name]
    template = step.toy_arguments if machine.toy else step.arguments
    prefetch_flag = shlex.quote(f"--prefetch={machine.prefetch}") if machine.prefetch.is_dir() else ""
    results = out / f"{name}.json"
    results.unlink(missing_ok=True)  # an earlier run's would pass for this one's
    arguments = template.format(json=shlex.quote(str(results)), prefetch=prefetch_flag)

    command = [sys.executable, *shlex.split(arguments)]
    environment = machine.environment
    if step.sanitized:
        command = [machine.sanitizer, "--error-exitcode=1", *command]
        # Within torch's cached blocks, an overrun would go unseen.
        environment = environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return run(command, environment, out / f"{name}.log", seconds)


def run(command, environment, log, seconds):
    with log.open("w") as stream:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=stream, stderr=subprocess.STDOUT, start_new_session=True
        )
        try:
            return "passed" if process.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                stop(process)


def stop(process):
    """Interrupt it first. pytest then prints the failures so far, and torchrun stops workers that a kill would miss."""
    os.killpg(process.pid, signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def earlier_steps(summary_path, toy):
    """What a former run into the same folder found. Running one step again leaves the others' entries."""
    if not summary_path.exists():
        return {}
    summary = json.loads(summary_path.read_text())
    return summary["steps"] if summary["toy"] == toy else {}


def run_steps(names, machine, out, deadline):
    """Returns whether all that could run passed."""
    summary_path = out / "summary.json"
    steps = earlier_steps(summary_path, machine.toy)
    shares_left = sum(STEPS[name].share for name in names if not obstacle(STEPS[name], machine))
    for name in names:
        step = STEPS[name]
        start = time.monotonic()
        if why := obstacle(step, machine):
            status = "skipped"
            (out / f"{name}.log").write_text(f"skipped: {why}\n")
        else:
            status = run_step(name, machine, out, (deadline - start) * step.share / shares_left)
            shares_left -= step.share
        seconds = round(time.monotonic() - start, 1)
        steps[name] = {"status": status, "seconds": seconds}
        summary_path.write_text(json.dumps({"toy": machine.toy, "steps": steps}, indent=1) + "\n")
        print(f"{name}: skipped, as {why}" if why else f"{name}: {status} in {seconds} s", flush=True)
    return all(steps[name]["status"] in ("passed", "skipped") for name in names)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the logs and the results")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", metavar="DIR", help="from `make wheels`")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS), metavar="STEP", help=", ".join(STEPS))
    parser.add_argument("--seconds", type=float, default=465, help="for all steps together (default: %(default)s)")
    parser.add_argument("--toy", action="store_true", help="tiny sizes on the CPU, to check this script")
    args = parser.parse_args(argv)

    deadline = time.monotonic() + args.seconds
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        machine = prepare(args.toy, args.wheels, Path(scratch))
        if not machine.toy and machine.gpus == 0:
            sys.exit("torch finds no CUDA device. --toy checks this script without one.")
        return 0 if run_steps(args.only, machine, out, deadline) else 1


if __name__ == "__main__":
    raise SystemExit(main())
