"""`gpuload bench load`, with each installed peer beside it.

Each peer is a `gpuload.benchmarks.trial.Loader`, and ends with tensors that it owns.
"""

import argparse
import importlib.util
import math
import os
from pathlib import Path
from typing import NamedTuple

import torch

from gpuload import QuantTensor
from gpuload.benchmarks.load import CONTENDERS, Contender
from gpuload.cli import bench_load
from gpuload.runtime.devices import resolve_device


def safetensors(source, files, device):
    from safetensors.torch import load_file

    def load():
        tensors = {}
        for file in files:
            tensors |= load_file(file, str(device))
        if device.type == "cpu":  # there they are views of a mapping that nothing has read yet
            return {name: tensor.clone() for name, tensor in tensors.items()}
        return tensors

    return load


def safetensors_prefetch(source, files, device):
    from safetensors import safe_open

    def load():
        tensors = {}
        for file in files:
            with safe_open(file, "pt") as handle, handle.prefetch(device=str(device)) as loader:
                tensors |= {name: view.clone() for name, view in loader}  # views of shared allocations
        return tensors

    return load


def instanttensor(source, files, device):
    from instanttensor import safe_open

    def load():
        with safe_open(list(files), "pt", device, copy=True) as handle:
            return dict(handle.tensors())

    return load


def fastsafetensors(source, files, device):
    from fastsafetensors import fastsafe_open

    def load():
        tensors = {}
        for file in files:
            with fastsafe_open([file], device=str(device), nogds=True) as handle:
                tensors |= {name: handle.get_tensor(name).clone() for name in handle.keys()}  # noqa: SIM118
        return tensors

    return load


def runai(source, files, device):
    from runai_model_streamer import SafetensorsStreamer

    def load():
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(files, owned=True)
            return {name: tensor.to(device) for name, tensor in streamer.get_tensors()}

    return load


def gguf_and_copy(source, files, device):
    import gguf

    def decoded(tensor):
        values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        if tensor.tensor_type == gguf.GGMLQuantizationType.F32:
            return torch.tensor(values, device=device)
        return torch.from_numpy(values).bfloat16().to(device)

    def load():
        tensors = {}
        for file in files:
            tensors |= {tensor.name: decoded(tensor) for tensor in gguf.GGUFReader(file).tensors}
        return tensors

    return load


def gguf_packed(source, files, device):
    import gguf

    def copied(tensor):
        data = torch.from_numpy(tensor.data).to(device, copy=True)
        if tensor.tensor_type == gguf.GGMLQuantizationType.F32:
            return data
        shape = tuple(reversed(tensor.shape.tolist()))
        return QuantTensor.from_blocks(data, tensor.tensor_type.name, shape)

    def load():
        tensors = {}
        for file in files:
            tensors |= {tensor.name: copied(tensor) for tensor in gguf.GGUFReader(file).tensors}
        return tensors

    return load


class Peer(NamedTuple):
    function: str  # of this file
    package: str  # which it imports
    kind: str = "safetensors"
    schemes: tuple[str, ...] = ("file",)
    needs_cuda: bool = False
    most_bytes: float = math.inf


PEERS = {
    "safetensors": Peer("safetensors", "safetensors"),
    "InstantTensor": Peer("instanttensor", "instanttensor", needs_cuda=True),
    "fastsafetensors": Peer("fastsafetensors", "fastsafetensors"),
    "Run:ai": Peer("runai", "runai_model_streamer", schemes=("file", "s3", "gs", "az")),
    "gguf + copy": Peer("gguf_and_copy", "gguf", kind="gguf", most_bytes=2e9),  # it decodes in NumPy
    "gguf, packed": Peer("gguf_packed", "gguf", kind="gguf"),
}


def available_peers(on_gpu, prefetch_folder):
    """The contenders among them that can run here. It says which cannot."""
    here = str(Path(__file__).parent)
    contenders = {}
    for name, peer in PEERS.items():
        if peer.needs_cuda and not on_gpu:
            print(f"skipped {name}: it needs CUDA")
        elif importlib.util.find_spec(peer.package) is None:
            print(f"skipped {name}: it needs {peer.package}")
        else:
            contenders[name] = Contender(
                f"load_peers:{peer.function}", (peer.kind,), peer.schemes, here, peer.most_bytes
            )
    if prefetch_folder and on_gpu:
        python_path = os.pathsep.join([str(prefetch_folder), here])
        contenders["prefetch"] = Contender("load_peers:safetensors_prefetch", ("safetensors",), python_path=python_path)
    else:
        print("skipped safetensors' prefetch: it needs --prefetch and CUDA")
    return contenders


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    bench_load.add_arguments(parser)
    parser.add_argument("--prefetch", type=Path, metavar="DIR", help="a folder that holds safetensors 0.9")
    args = parser.parse_args(argv)
    on_gpu = resolve_device(args.device).type == "cuda"
    return bench_load.run(args, CONTENDERS | available_peers(on_gpu, args.prefetch))


if __name__ == "__main__":
    raise SystemExit(main())
