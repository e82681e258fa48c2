"""Make a case: a tiny random language model, its conversion by llama.cpp, and its line in cases.json.

    python tests/data/families/make.py ~/llama.cpp olmoe '{"num_experts": 4, "num_experts_per_tok": 2}'

Give fields other values than their defaults where you can, since a setting that is lost shows only then. A null
leaves out one of `FIELDS`.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
import transformers

HERE = Path(__file__).parent
FIELDS = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def make_config(model_type, fields):
    fields = {name: value for name, value in (FIELDS | fields).items() if value is not None}
    return transformers.AutoConfig.for_model(model_type, **fields)


def save_model(config, folder, auto_class="AutoModelForCausalLM"):
    """Every weight is random, and a multiple of 1/512 so that it survives adding and subtracting one."""
    model = getattr(transformers, auto_class).from_config(config, dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.copy_(torch.randint(-256, 256, tensor.shape, generator=generator) / 512)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    return type(model).__name__


def convert(llama_cpp, model_class, fields, folder, path):
    """Run the converter without its step for the tokenizer, which a tiny model lacks. Returns the architecture."""
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]  # it needs its own version of gguf
    import conversion
    import gguf

    converter = conversion.get_model_class(model_class)(folder, gguf.LlamaFileType.MOSTLY_BF16, path)
    converter.set_vocab = lambda: None
    for name, value in fields.items():  # transformers renames some fields, and the converter reads the published names
        if value is not None:
            converter.hparams.setdefault(name, value)
    converter.write()
    return gguf.MODEL_ARCH_NAMES[converter.model_arch]


def list_case(name, architecture, auto_class="AutoModelForCausalLM"):
    cases = json.loads((HERE / "cases.json").read_text())
    cases[name] = {"architecture": architecture, "auto_class": auto_class, "compare": "logits"}
    lines = [f"{json.dumps(key)}: {json.dumps(case)}" for key, case in cases.items()]
    (HERE / "cases.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_cpp", type=Path, help="a checkout of llama.cpp")
    parser.add_argument("model_type", help="transformers' name for the model")
    parser.add_argument("fields", type=json.loads, nargs="?", default={}, help="fields of its configuration, as JSON")
    parser.add_argument("--name", help="of the case (default: the model type)")
    arguments = parser.parse_args()

    name = arguments.name or arguments.model_type
    folder = HERE / name
    model_class = save_model(make_config(arguments.model_type, arguments.fields), folder / "hf")
    architecture = convert(arguments.llama_cpp, model_class, arguments.fields, folder / "hf", folder / "BF16.gguf")
    list_case(name, architecture)


if __name__ == "__main__":
    main()
