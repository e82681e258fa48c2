"""Views, copies and picks stay packed, or decode only what they need. test_twin.py sweeps their values."""

import pytest
import torch
import torch.nn.functional as F

import gpuload
from files import Blocks, assert_same, write_gguf
from gpuload import QuantTensor
from quant.weights import pair

VIEWS = [
    lambda w: w[1],
    lambda w: w[-1, 2],
    lambda w: w[1:3],
    lambda w: w[::2, 1:, 5:300:7],
    lambda w: w[2].T,
    lambda w: w.mT[1],
    lambda w: w.view(12, 512)[3:7],
    lambda w: w.chunk(2, dim=1)[1][2],
    lambda w: w.unbind()[3][None].expand(2, 3, 512),
    lambda w: w[2:2],
    lambda w: w.detach()[3, 2, 511],
]


@pytest.mark.parametrize("made_in_inference", [False, True])
@pytest.mark.parametrize("used_in_inference", [False, True])
def test_views_stay_packed_and_refuse_writes(made_in_inference, used_in_inference, device):
    with torch.inference_mode(made_in_inference):
        packed, dense = pair(device, 4, 3, 512)
    for view in VIEWS:
        with torch.inference_mode(used_in_inference):
            assert isinstance(view(packed), QuantTensor)
            assert_same(view(packed), view(dense))
            assert_same(view(packed) * 2, view(dense) * 2)
            assert_same(view(packed).to(torch.float16).clone(), view(dense).half())
            with pytest.raises(RuntimeError, match="read-only"):
                view(packed).zero_()
    assert_same(packed, dense)


def test_indexing_an_expert_copies_nothing_and_decodes_only_it(tmp_path, device, decodes):
    experts = {f"experts.{n}.w": Blocks.random("Q5_0", 4, 64, seed=n) for n in range(3)}
    stored = {name.replace("experts", "blk.0.ffn_up").replace(".w", ".weight"): t for name, t in experts.items()}
    (stacked,) = gpuload.load(write_gguf(tmp_path / "m.gguf", stored, "olmoe"), device, dequantize=False).values()
    assert stacked[2].parts["blocks"].data_ptr() == stacked.parts["blocks"][2].data_ptr()
    assert stacked[2].parts["blocks"].shape == (4, 44)
    assert_same(stacked[2], experts["experts.2.w"].values.bfloat16())
    assert_same(stacked[torch.tensor([-2], device=device)], experts["experts.1.w"].values.bfloat16()[None])
    assert decodes == [256, 256]


def test_embedding_decodes_only_its_rows(device, decodes):
    packed, dense = pair(device, 50, 256)
    ids = torch.tensor([[49, 0, 7], [7, 7, 1]], device=device)
    assert_same(F.embedding(ids, packed), dense[ids])
    assert decodes == [6 * 256]
    assert_same(F.embedding(ids[0, 0], packed), dense[49])
    assert_same(F.embedding(ids[:0], packed), dense[ids[:0]])
    assert_same(F.embedding(ids, packed.T), dense.T[ids])
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([-1]), packed.cpu())


def test_a_cast_shares_the_blocks_and_a_copy_does_not():
    packed, _ = pair("cpu", 2, 256)
    assert packed.half().parts["blocks"] is packed.parts["blocks"]
    for copy in packed.clone(), packed.to(packed.dtype, copy=True):
        assert copy.parts["blocks"].data_ptr() != packed.parts["blocks"].data_ptr()


def test_picking_from_the_transpose_of_a_square_gives_its_own_rows(device):
    packed, dense = pair(device, 32, 32, format="Q8_0")
    ids = torch.tensor([31, 2], device=device)
    assert_same(F.embedding(ids, packed.T), dense.T[ids])
    assert_same(packed.T[ids], dense.T[ids])
