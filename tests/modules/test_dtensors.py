"""Each rank fills its own part. The checks are in the script that torchrun runs."""

import subprocess
import sys
from pathlib import Path


def test_dtensors_on_four_ranks(tmp_path):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=4",
    ]
    done = subprocess.run([*command, Path(__file__).parents[1] / "ranks.py", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.glob("passed*")) == [f"passed{rank}" for rank in range(4)]
