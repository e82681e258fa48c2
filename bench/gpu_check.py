"""Collect the GPU evidence offline, from a plain checkout, in three commands of under nine minutes each.

    python bench/gpu_check.py tests --out DIR
    python bench/gpu_check.py loads --out DIR
    python bench/gpu_check.py kernels --out DIR

Each writes DIR/PART.json and DIR/PART.log as it goes, and prints its tables last. A part is a few steps. Each step is a
process with a share of the time, so one that fails or hangs costs only its own remaining results.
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
GRACE_SECONDS = 4  # between interrupting a step and killing it
ENDING_SECONDS = 8  # that a step which stops by itself keeps for starting and for printing
SAVE_SECONDS = 2  # between two savings of a running step's results

PYTEST = "-m pytest -q --tb=short -p no:cacheprovider --continue-on-collection-errors -m 'cuda and not slow'"
# Workers take the tests in the order given, a few at a time. Only a GPU can settle the races between streams.
RACES = "tests/transfer"
PARALLEL = "-n {workers} --maxschedchunk 4"
LOADS = "-m gpuload bench load --peers --device cuda --repeats 1 --warm-calls 5 --json {json}"
LARGE = "--real-shapes --gb 16 --no-cold"
# An offline machine may be unable to resolve its own name.
TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node={ranks}"


class Step(NamedTuple):
    """One Python process. Its arguments may name the fields of `Machine`, its {json} file and its {seconds}."""

    share: int  # of the time, against the shares of the steps that are still to come
    command: str
    full: str = ""  # more arguments, which set its size
    toy: str | None = ""  # the same under --toy. None leaves it out, as the software driver cannot run it.
    shown_lines: int = 0  # how many of its last lines are printed at the end
    sanitized: bool = False  # whether it runs under compute-sanitizer


# Within each part, the most wanted steps come first.
PARTS = {
    "tests": {
        "tests": Step(10, f"{PYTEST} {PARALLEL}", f"{RACES} {{other_tests}}", f"{RACES} -k 'stream and caller'", 25),
        "demo": Step(1, "-m gpuload demo --device cuda --backend triton", shown_lines=3),
        "nccl": Step(2, TORCHRUN + " bench/replicas.py --json {json}", "--gb 0.5", toy=None, shown_lines=7),
        "sanitizer": Step(3, PYTEST, "tests/kernels/test_tables.py", toy=None, shown_lines=2, sanitized=True),
    },
    "loads": {
        "gguf": Step(3, f"{LOADS} --models gguf", LARGE, "--gb 0.002", 12),
        "dense": Step(4, f"{LOADS} --models dense", LARGE, "--gb 0.002", 15),
        "moe": Step(4, f"{LOADS} --models moe", LARGE, "--gb 0.002", 15),
        "feed": Step(2, "bench/feed_study.py --json {json}", "--gb 8", "--gb 0.02", 30),
        "cold": Step(1, f"{LOADS} --models dense", "--real-shapes --gb 2", "--gb 0.002", 15),
    },
    "kernels": {
        "dequant": Step(
            3,
            "-m gpuload bench dequant --device cuda --json {json}",
            "--sizes 8192x8192",
            "--types Q4_0 AWQ4 --sizes 256x256",
            45,
        ),
        "matmul": Step(
            2,
            "-m gpuload bench matmul --device cuda --json {json}",
            "--sizes 4096x4096 14336x4096",
            "--types Q4_K --sizes 256x256",
            25,
        ),
        "matmul_sweep": Step(5, "bench/matmul_sweep.py --json {json} --seconds {seconds}", toy="--toy", shown_lines=30),
        "large_models": Step(3, "bench/large_models.py --json {json}", toy="--toy", shown_lines=12),
        "packed_model": Step(3, "bench/packed_model.py --json {json}", toy="--toy", shown_lines=8),
        "dequant_peers": Step(
            2,
            "-m gpuload bench dequant --device cuda --peers --json {json}",
            "--types Q4_0 Q4_K --sizes 8192x8192",
            toy=None,
            shown_lines=20,
        ),
        "dequant_sweep": Step(2, "bench/dequant_sweep.py --json {json} --seconds {seconds}", toy="--toy"),
    },
}


class Machine(NamedTuple):
    """What the steps have to run with."""

    environment: dict[str, str]
    gpu_name: str
    gpus: int
    ranks: int  # for NCCL
    workers: int  # of pytest
    other_tests: str  # the paths of all but RACES
    new_safetensors: Path  # the folder of safetensors 0.9, which only the loads use, for its `prefetch`
    sanitizer: str | None  # the path of compute-sanitizer


def prepare(wheels, scratch):
    """Unpack the wheels into `scratch`, and see what this machine has."""
    packages = scratch / "packages"
    new_safetensors = scratch / "new_safetensors"
    for wheel in sorted(wheels.glob("*.whl")):
        if not suits_this_python(wheel.name):
            print(f"left out {wheel.name}: it was built for another Python", flush=True)
        elif wheel.name.startswith("safetensors-"):
            unpack(wheel, new_safetensors)
        else:
            unpack(wheel, packages)

    python_path = [str(ROOT / "src"), str(ROOT / "kernels"), str(packages), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(scratch),  # so that the models of a step that was killed are removed too
        "TRITON_INTERPRET": "0",
        "COLUMNS": "120",
    }
    gpu_names = find_gpus(environment)
    test_files = sorted(path.relative_to(ROOT) for path in ROOT.glob("tests/**/test_*.py"))
    return Machine(
        environment=environment,
        gpu_name=gpu_names[0] if gpu_names else "",
        gpus=len(gpu_names),
        ranks=max(len(gpu_names), 2),
        workers=min(len(os.sched_getaffinity(0)), 16),  # each has a CUDA context
        other_tests=shlex.join(str(path) for path in test_files if not path.is_relative_to(RACES)),
        new_safetensors=new_safetensors,
        sanitizer=shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer"),
    )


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


def find_gpus(environment):
    """The GPUs' names. Asking also takes the slow first import from a cold disk out of the first step's time."""
    program = (
        "import json, torch, gpuload.cli.demo;"
        "print(json.dumps([torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]))"
    )
    process = subprocess.run([sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, text=True)
    if process.returncode:
        sys.exit("gpuload cannot be imported. `make wheels` fetches what an offline machine may lack.")
    return json.loads(process.stdout.splitlines()[-1])


def obstacle(step, machine, toy):
    """Why the step cannot run, or None if it can."""
    if toy and step.toy is None:
        return "it has no toy size"
    if step.sanitized and machine.sanitizer is None:
        return "compute-sanitizer is not on the path"
    return None


def start(step, machine, toy, results, log, seconds):
    """Start the step's process, which writes to the files `results` and `log`."""
    template = f"{step.command} {step.toy if toy else step.full}"
    arguments = template.format(
        json=shlex.quote(str(results)), seconds=round(seconds - ENDING_SECONDS), **machine._asdict()
    )
    command = [sys.executable, *shlex.split(arguments)]
    environment = machine.environment
    if step.sanitized:
        command = [machine.sanitizer, "--error-exitcode=1", *command]
        # Within torch's cached blocks, an overrun would go unseen.
        environment = environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    if LOADS in step.command:
        environment = environment | {"PYTHONPATH": f"{machine.new_safetensors}{os.pathsep}{environment['PYTHONPATH']}"}
    if PARALLEL in step.command:  # or each worker would start a thread for every core
        environment = environment | {"OMP_NUM_THREADS": "2"}
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)


def watch(process, deadline, save):
    """Call `save` now and then until the process ends. Returns "passed", "failed" or "out of time"."""
    try:
        while (seconds_left := deadline - time.monotonic()) > 0:
            with suppress(subprocess.TimeoutExpired):
                return "passed" if process.wait(min(seconds_left, SAVE_SECONDS)) == 0 else "failed"
            save()
        return "out of time"
    finally:
        if process.poll() is None:
            stop(process)


def stop(process):
    """Interrupt, and then kill. So pytest prints its failures, and torchrun stops workers that a kill would miss."""
    os.killpg(process.pid, signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Evidence:
    """A part's two files. Running some of its steps again leaves the results of the others."""

    def __init__(self, out, part, hardware, toy):
        self.log_path = out / f"{part}.log"
        self.json_path = out / f"{part}.json"
        self.report = {"hardware": hardware, "toy": toy, "steps": {}}
        if self.json_path.exists():
            earlier = json.loads(self.json_path.read_text())
            if (earlier["hardware"], earlier["toy"]) == (hardware, toy):
                self.report = earlier

    def save(self, name, status, seconds, results):
        entry = self.report["steps"][name]
        entry.update(status=status, seconds=round(seconds, 1))
        with suppress(FileNotFoundError, json.JSONDecodeError):  # the step may be writing it just now
            entry["results"] = json.loads(results.read_text())
        self.json_path.write_text(json.dumps(self.report, indent=1) + "\n")


def run_step(name, step, machine, evidence, deadline):
    """Run one step, and return the last lines that it printed."""
    began = time.monotonic()
    results = Path(machine.environment["TMPDIR"], f"{name}.json")
    evidence.report["steps"][name] = {}
    toy = evidence.report["toy"]

    def save(status="running"):
        evidence.save(name, status, time.monotonic() - began, results)

    if why := obstacle(step, machine, toy):
        save("skipped")
        return [f"skipped, as {why}"]
    with evidence.log_path.open("a+", errors="replace") as log:
        print(f"\n==== {name}", file=log, flush=True)
        output_start = log.tell()
        save(watch(start(step, machine, toy, results, log, deadline - began), deadline, save))
        log.seek(output_start)
        lines = [line.rstrip() for line in log if line.strip()]
    return lines[len(lines) - min(step.shown_lines, len(lines)) :]


def run_steps(steps, machine, evidence, deadline):
    """Each step passes the time that it does not use to the next. Returns whether all that could run passed."""
    shares_left = sum(step.share for step in steps.values())
    last_lines = {}
    for name, step in steps.items():
        now = time.monotonic()
        own_deadline = now + (deadline - now) * step.share / shares_left
        shares_left -= step.share
        last_lines[name] = run_step(name, step, machine, evidence, own_deadline)

    for name, lines in last_lines.items():
        print(f"==== {name}", *lines, sep="\n")
    print(f"==== {machine.gpu_name}")
    entries = {name: evidence.report["steps"][name] for name in steps}
    for name, entry in entries.items():
        print(f"{name:16}{entry['status']:14}{entry['seconds']:6.1f} s")
    return all(entry["status"] in ("passed", "skipped") for entry in entries.values())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the log and the results")
    parser.add_argument("--wheels", type=Path, default=ROOT / "wheels", metavar="DIR", help="from `make wheels`")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="some of the part's steps, which share all its time")
    parser.add_argument("--seconds", type=float, default=510, help="for the whole command (default: %(default)s)")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to rehearse on the software driver")
    args = parser.parse_args(argv)
    known = PARTS[args.part]
    if not known.keys() >= set(args.only or ()):
        parser.error(f"the steps of {args.part} are {', '.join(known)}")
    steps = {name: known[name] for name in args.only or known}

    signal.signal(signal.SIGINT, signal.default_int_handler)  # the steps of a background job would ignore it
    deadline = time.monotonic() + args.seconds
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        machine = prepare(args.wheels, Path(scratch))
        if not machine.gpus:
            sys.exit("torch finds no CUDA device. To rehearse, run this with --toy under tests/tools/softcuda/run.py.")
        evidence = Evidence(out, args.part, machine.gpu_name, args.toy)
        return 0 if run_steps(steps, machine, evidence, deadline) else 1


if __name__ == "__main__":
    raise SystemExit(main())
