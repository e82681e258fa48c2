"""`gpuload bench dequant` with its peers, for the GPU check.

python bench/dequant_peers.py --json FILE [--toy]
"""

import sys

from gpuload.cli.main import main

if __name__ == "__main__":
    size = "256x256" if "--toy" in sys.argv else "8192x8192"
    rest = [argument for argument in sys.argv[1:] if argument != "--toy"]
    raise SystemExit(main(["bench", "dequant", "--types", "Q4_0", "Q4_K", "--sizes", size, "--peers", *rest]))
