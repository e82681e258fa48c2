import torch

from files import randn
from gpuload.benchmarks.trial import checksum


def test_the_checksum_sees_a_moved_row_or_column_but_not_stacking():
    experts = randn(3, 4, 5, dtype=torch.bfloat16)
    assert checksum([experts]) == checksum([*experts.flip(0), torch.empty(0, 2)])
    assert len({checksum([experts]), checksum([experts.flip(1)]), checksum([experts.flip(2)])}) == 3
