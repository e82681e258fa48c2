"""`gpuload bench load`, with each installed peer beside it. Every loader ends with tensors that it owns."""

import argparse
import importlib.util
from pathlib import Path

import torch

from gpuload.benchmarks.load import CONTENDERS, Contender
from gpuload.cli import bench_load
from gpuload.runtime.devices import resolve_device


def safetensors(path, files, device):
    from safetensors.torch import load_file

    def load():
        tensors = {name: tensor for file in files for name, tensor in load_file(file, str(device)).items()}
        # On the CPU these are views of a mapping that nothing has read yet.
        return {name: tensor.clone() for name, tensor in tensors.items()} if device.type == "cpu" else tensors

    return load


def safetensors_prefetch(path, files, device):
    from safetensors import safe_open

    def load():
        tensors = {}
        for file in files:
            with safe_open(file, "pt") as handle, handle.prefetch(device=str(device)) as loader:
                tensors |= {name: view.clone() for name, view in loader}  # views of shared allocations
        return tensors

    return load


def instanttensor(path, files, device):
    from instanttensor import safe_open

    def load():
        with safe_open(list(files), "pt", device, copy=True) as handle:
            return dict(handle.tensors())

    return load


def fastsafetensors(path, files, device):
    from fastsafetensors import fastsafe_open

    def load():
        tensors = {}
        for file in files:
            with fastsafe_open([file], device=str(device), nogds=True) as handle:
                tensors |= {name: handle.get_tensor(name).clone() for name in handle.keys()}  # noqa: SIM118
        return tensors

    return load


def runai(path, files, device):
    from runai_model_streamer import SafetensorsStreamer

    def load():
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(files, owned=True)
            return {name: tensor.to(device) for name, tensor in streamer.get_tensors()}

    return load


def gguf_and_copy(path, files, device):
    import gguf

    def decoded(tensor):
        values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        if tensor.tensor_type == gguf.GGMLQuantizationType.F32:
            return torch.tensor(values, device=device)
        return torch.from_numpy(values).bfloat16().to(device)

    return lambda: {tensor.name: decoded(tensor) for file in files for tensor in gguf.GGUFReader(file).tensors}


# Function, package, kind of file, and whether it needs CUDA.
PEERS = {
    "safetensors": ("safetensors", "safetensors", "safetensors", False),
    "InstantTensor": ("instanttensor", "instanttensor", "safetensors", True),
    "fastsafetensors": ("fastsafetensors", "fastsafetensors", "safetensors", False),
    "Run:ai": ("runai", "runai_model_streamer", "safetensors", False),
    "gguf + copy": ("gguf_and_copy", "gguf", "gguf", False),
}
URLS = {"Run:ai": ("s3", "gs", "az")}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    bench_load.add_arguments(parser)
    parser.add_argument("--prefetch", type=Path, metavar="DIR", help="a folder that holds safetensors 0.9")
    args = parser.parse_args(argv)
    here, on_gpu = str(Path(__file__).parent), resolve_device(args.device).type == "cuda"
    contenders = dict(CONTENDERS)
    for name, (function, package, kind, needs_cuda) in PEERS.items():
        if importlib.util.find_spec(package) and (on_gpu or not needs_cuda):
            reads = ("file", *URLS.get(name, ()))
            contenders[name] = Contender(f"load_peers:{function}", (kind,), here, reads)
        else:
            print(f"skipped {name}: it needs {package}{' and CUDA' * needs_cuda}")
    if args.prefetch and on_gpu:
        contenders["prefetch"] = Contender(
            "load_peers:safetensors_prefetch", ("safetensors",), f"{args.prefetch}:{here}"
        )
    else:
        print("skipped safetensors' prefetch: it needs --prefetch and CUDA")
    return bench_load.run(args, contenders)


if __name__ == "__main__":
    raise SystemExit(main())
