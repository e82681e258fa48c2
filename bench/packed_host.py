"""The host's time for one token through a packed 4096x4096 layer, beside that of `x + x`.

It reads no results, so the software driver's null mode will do in place of a GPU.
"""

import statistics
import time

import torch
import torch.nn.functional as F

from gpuload import QuantTensor
from gpuload.formats import BLOCKS

SIZE = 4096
CALLS = 200  # in one round
ROUNDS = 50


def microseconds(call):
    """This thread's CPU time for one call, without waiting for the device."""
    start = time.thread_time()
    for _ in range(CALLS):
        call()
    elapsed = time.thread_time() - start
    torch.cuda.synchronize()
    return elapsed / CALLS * 1e6


def main():
    format = BLOCKS["Q4_K"]
    row_bytes = SIZE // format.block * format.block_bytes
    blocks = torch.zeros(SIZE, row_bytes, dtype=torch.uint8, device="cuda")
    weight = torch.nn.Parameter(QuantTensor.from_blocks(blocks, format.name, (SIZE, SIZE)), requires_grad=False)
    x = torch.zeros(1, 1, SIZE, dtype=torch.bfloat16, device="cuda")
    for mode in torch.no_grad, torch.inference_mode:
        sums = []
        products = []
        with mode():
            for _ in range(ROUNDS):  # in turn, so that both meet the same noise
                sums.append(microseconds(lambda: x + x))
                products.append(microseconds(lambda: F.linear(x, weight)))
        addition = statistics.median(sums)
        product = statistics.median(products)
        print(f"{mode.__name__}: F.linear {product:.1f} µs, x + x {addition:.1f} µs, {product / addition:.1f} times")


if __name__ == "__main__":
    main()
