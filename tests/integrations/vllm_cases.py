"""Run by test_vllm.py: python vllm_cases.py OUT. It imports vLLM once, and forks for each line of its input.

A line is a function's name and its arguments, as JSON. The answer, a line in the file OUT, is its result or its error.
"""

import functools
import gc
import hashlib
import json
import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

sys.path.append(str(Path(__file__).parents[2] / "bench"))
import vllm_rank  # first, since it sets vLLM's environment

# isort: split
import torch
import vllm.model_executor.models.transformers  # which serves Llama
import vllm.utils.system_utils
from vllm import LLM, SamplingParams
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import DefaultModelLoader

from gpuload.modules.through.trace import Trace
from vllm_rank import forked

ENGINE = {
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.05,
    "max_model_len": 64,
    "skip_tokenizer_init": True,
}


def zero(model):
    for parameter in model.parameters():
        parameter.data.zero_()


def bytes_of_a_reload(worker, path):
    with vllm_rank.counting() as sums:
        worker.reload_weights(weights_path=path)
    return dict(sums)


def serve(reloads=(), environment=(), **options):
    """The tokens and each rank's digests, at first and after each reload."""
    os.environ.update(environment, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    # vLLM would spawn its workers, and each would import it anew.
    vllm.utils.system_utils._maybe_force_spawn = lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork")
    llm = LLM(**ENGINE | options)

    def state():
        prompt = {"prompt_token_ids": [1, 5, 9, 20, 7]}
        llm.reset_prefix_cache()
        [output] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=4, detokenize=False, ignore_eos=True))
        return {"tokens": list(output.outputs[0].token_ids), "digests": llm.apply_model(digests)}

    try:
        states = [state()]
        for path in reloads:
            llm.apply_model(zero)
            sums = llm.collective_rpc(bytes_of_a_reload, args=(path,))
            states.append(state() | {"bytes": sums})
        return states
    finally:
        llm.llm_engine.engine_core.shutdown()


def digests(model):
    """Of copies, since gpuload lets no copy wait for memory that NumPy has seen."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    described = {}
    for name, tensor in tensors.items():
        data = b"" if tensor.is_meta else tensor.detach().flatten().clone().view(torch.uint8).numpy()
        described[name] = f"{type(tensor)} {tensor.dtype} {tensor.shape} {hashlib.sha256(data).hexdigest()}"
    return described


def compare(config, change=None, **extras):
    """Load a model by each loader. What differs, and what gpuload did."""
    results = {}
    for loader in vllm_rank.loader("auto"), vllm_rank.loader("gpuload", **extras):
        model = vllm_rank.new_model(config)
        if change:
            change(model)
        blank = digests(model)
        with (
            vllm_rank.counting() as sums,
            mock.patch.object(Trace, "stand_in", autospec=True, side_effect=Trace.stand_in) as stand_in,
        ):
            loader.load_weights(model, config.model_config)
        results[type(loader) is DefaultModelLoader] = digests(model)
    theirs, ours = results[True], results[False]
    return {
        "different": [name for name in theirs | ours if theirs.get(name) != ours.get(name)],
        "filled": sum(ours[name] != blank.get(name) for name in ours),
        "kept": sum(parameter.nbytes for parameter in model.parameters()),
        "traced": stand_in.call_count,
        **sums,
    }


def pretended_ranks(folder, ranks, weights=None, **options):
    """Each rank is its group's size, its number, and whether it is parallel by experts."""
    with vllm_rank.engine(folder, **options) as config:
        results = []
        for rank in ranks:
            vllm_rank.pretend(config, *rank)
            results.append(compare(config, share_reads=False, weights=weights))
        return results


def real_ranks(folder, **options):
    def one(rank):
        with vllm_rank.engine(folder, port, rank, **options) as config:
            return compare(config)

    port = vllm_rank.get_open_port()
    return forked(functools.partial(one, 0), functools.partial(one, 1))


def with_two_experts_swapped(folder):
    """In the last layer's placement map. A sample of its experts would not show that."""

    def swap(model):
        *_, layer = [module for module in model.modules() if isinstance(module, RoutedExperts)]
        placement = layer.expert_map_manager.expert_map
        placement[[1, 2]] = placement[[2, 1]]

    with vllm_rank.engine(folder) as config:
        vllm_rank.pretend(config, 2, 0, by_experts=True)
        return [compare(config, change, share_reads=False) for change in (None, swap)]


def given(folder, secondary):
    """What each loader gives a model that keeps its tensors, with an expert filter and a secondary source."""

    class Model(torch.nn.Module):
        secondary_weights = (DefaultModelLoader.Source(secondary, None, prefix="tower."),)

        def load_weights(self, weights):
            self.kept = list(weights)

    results = {}
    with vllm_rank.engine(folder) as config:
        for format in "auto", "gpuload":
            loader, model = vllm_rank.loader(format), Model()
            loader.local_expert_ids = {1, 2}
            loader.load_weights(model, config.model_config)
            results[format] = [
                [name, repr((type(tensor), tensor.dtype, tensor.shape, tensor.device)), tensor.double().sum().item()]
                for name, tensor in model.kept
            ]
    return results


def ngram_table(folder, tables, settings, on_disk):
    """vLLM's n-gram layer alone, since its model needs a GPU. Each loader's digests, and where it left the rows."""
    from vllm.config.engram import EngramConfig
    from vllm.models.qwen4_exp.nvidia import ngram_embedding

    ngram_embedding.is_uva_available = lambda: False  # or the table would be pinned, which needs a driver
    results = {}
    with vllm_rank.engine(folder) as config:
        config.engram_config = EngramConfig(cpu_offload=not on_disk, disk_offload=on_disk)
        config.model_config.model = tables
        for format in "auto", "gpuload":
            layer = ngram_embedding.Qwen4ExpNGramEmbedding(
                SimpleNamespace(**settings), settings["ple_embed_dim"], 0, 8, data_parallel_rank=0, prefix="ple"
            )
            vllm_rank.loader(format).load_weights(layer, config.model_config)
            table = layer.ngram_embedding
            results[format] = {"kind": type(table).__name__, "digests": digests(layer)}
            if on_disk:
                table.bind_file_shards()
                _, offsets = table._sources["weight"]
                results[format] |= {"files": list(table._fds), "offsets": offsets.tolist()}
    return results


def synthetic(**arguments):
    return str(vllm_rank.synthetic(**arguments))


def main(out):
    logging.disable(logging.WARNING)
    gc.freeze()  # or a collection in a child would copy every page
    with open(out, "w") as answers:
        for line in sys.stdin:
            function, arguments = json.loads(line)
            try:
                answer = {"result": forked(functools.partial(globals()[function], **arguments))[0]}
            except RuntimeError as error:
                answer = {"error": str(error)}
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    import vllm_cases  # vLLM pickles functions for its workers, which could not find them in `__main__`

    vllm_cases.main(sys.argv[1])
