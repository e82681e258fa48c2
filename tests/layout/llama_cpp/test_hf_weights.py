"""Every tensor is converted, left out with a warning, or keeps all of them from being converted."""

import pytest
import torch

import gpuload
from files import assert_same, randn, write_gguf
from llama_cpp import DATA, rewritten


@pytest.mark.parametrize(
    ("architecture", "settings", "extra", "cause"),
    [
        ("rwkv7", {}, {}, "no table for the architecture 'rwkv7'"),
        ("falcon-h1", {}, {}, "'falcon-h1' cannot be undone"),
        ("llama", {"attention.head_count": 2}, {"blk.0.novel.weight": randn(2)}, "'blk.0.novel.weight' has no known"),
        ("llama", {}, {}, "no single positive attention.head_count"),
    ],
)
def test_never_half_converted(architecture, settings, extra, cause, tmp_path):
    stored = {"token_embd.weight": randn(4, 8), "blk.0.attn_q.weight": randn(8, 8)} | extra
    path = write_gguf(tmp_path / "m.gguf", stored, architecture, settings)
    with pytest.warns(UserWarning, match=f"{cause}.*names='stored'") as caught:
        assert_same(gpuload.load(path), stored)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(gpuload.CheckpointError, match=cause):
        gpuload.open(path, names="hf")


def test_stored_names_are_the_files_own_and_quiet(converted, recwarn, tmp_path):
    model = converted("mixtral")
    recwarn.clear()
    assert_same(gpuload.load(model.f32, names="stored", experts="separate"), model.tensors)
    assert_same(gpuload.load(model.hf, names="stored"), model.saved)
    assert list(gpuload.open(write_gguf(tmp_path / "flux.gguf", {"img_in.weight": randn(2)}, "flux"))) == [
        "img_in.weight"
    ]
    assert not recwarn


@pytest.mark.parametrize("spare", ["v.blk.0.attn_q.weight", "cls.output.weight", "blk.2.nextn.novel.weight"])
def test_a_spare_tower_head_or_prediction_layer_is_left_out_by_name(spare, tmp_path):
    source = DATA / "qwen35_wide/BF16.gguf"
    settings = {"block_count": 3, "nextn_predict_layers": 1}
    path = rewritten(source, tmp_path / "m.gguf", {spare: randn(2, 32)}, settings)
    with pytest.warns(UserWarning, match=f"leaving out {spare}"):
        weights = gpuload.load(path, "cpu", names="hf")
    assert_same(weights, gpuload.load(source, "cpu", torch.float32))


def test_a_tensor_in_two_forms_is_refused(tmp_path):
    stored = {"blk.0.attn_qkv.weight": randn(24, 8), "blk.0.attn_q.weight": randn(8, 8)}
    path = write_gguf(tmp_path / "m.gguf", stored, "qwen2", {"attention.head_count": 2})
    with pytest.raises(gpuload.CheckpointError, match=r"attn_q\.weight in two forms"):
        gpuload.open(path, names="hf")
