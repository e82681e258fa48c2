"""Make the cases for the architectures that only Ollama writes: python tests/data/families/make_with_ollama.py

It needs `ollama` on the path, and a running `ollama serve`. Each model is another case's with new random weights,
and is given to Ollama in the form in which it is published.
"""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers
from make import HERE, list_case, save_model
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def remake(case, folder, auto_class, **fields):
    """Save a model with the configuration of this case. Returns its tensors and its config.json."""
    config = transformers.AutoConfig.from_pretrained(HERE / case / "hf", **fields)
    save_model(config, folder, auto_class)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    return tensors, json.loads((folder / "config.json").read_text())


def with_published_rope(config):
    scaling = config.pop("rope_parameters")
    return config | {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}


def make_gptoss(folder, auto_class):
    """Ollama takes only MXFP4 experts. `folder` gets their decoded values."""
    tensors, config = remake("gpt_oss", folder, auto_class, intermediate_size=32)
    published = dict(tensors)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = published.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -3, codes.shape[:-1])
        published[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
        published[f"{name}_scales"] = (exponents + 127).byte()
        values = torch.ldexp(E2M1[codes], exponents[..., None])
        tensors[name] = values.flatten(2).mT.contiguous().bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    extras = {"experts_per_token": config["num_experts_per_tok"], "initial_context_length": 64}
    return published, with_published_rope(config) | extras


def make_qwen25vl(folder, auto_class):
    tensors, config = remake("qwen25vl", folder, auto_class)
    text = with_published_rope(config.pop("text_config"))
    text["rope_scaling"]["type"] = "mrope"
    return tensors, text | config


def convert(tensors, config, target):
    tokenizer = {
        "added_tokens": [],
        "model": {"vocab": {f"t{n}": n for n in range(config["vocab_size"])}, "merges": []},
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        (folder / "Modelfile").write_text("FROM .\n")
        subprocess.run(["ollama", "create", "gpuload-case"], cwd=folder, check=True)
    modelfile = subprocess.check_output(["ollama", "show", "--modelfile", "gpuload-case"], text=True)
    (blob,) = [line.removeprefix("FROM ") for line in modelfile.splitlines() if line.startswith("FROM ")]
    shutil.copyfile(blob, target)
    subprocess.run(["ollama", "rm", "gpuload-case"], check=True)


def main():
    torch.manual_seed(0)
    for architecture, make, auto_class in [
        ("gptoss", make_gptoss, "AutoModelForCausalLM"),
        ("qwen25vl", make_qwen25vl, "AutoModelForImageTextToText"),
    ]:
        folder = HERE / f"ollama_{architecture}"
        tensors, config = make(folder / "hf", auto_class)
        convert(tensors, config, folder / "BF16.gguf")
        list_case(folder.name, architecture, auto_class)


if __name__ == "__main__":
    main()
