"""Run by test_vllm.py, in a process for each case: python vllm_cases.py FUNCTION OUT ARGUMENTS_AS_JSON."""

import json
import logging
import sys
from pathlib import Path

ENGINE = {
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.05,
    "max_model_len": 64,
    "skip_tokenizer_init": True,
}


def digests(model):
    from vllm.model_executor.model_loader.weight_checksum import compute_tensor_digests

    return compute_tensor_digests(model)


def zero(model):
    for parameter in model.parameters():
        parameter.data.zero_()


def reports_of_a_reload(worker, path):
    reports, handler = [], logging.Handler()
    handler.emit = lambda record: reports.append([record.report.bytes_read, record.report.bytes_stored])
    logger = logging.getLogger("gpuload")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    worker.reload_weights(weights_path=path)
    logger.removeHandler(handler)
    return reports


def serve(reloads=(), **options):
    """The tokens and each rank's digests, at first and after each reload."""
    from vllm import LLM, SamplingParams

    llm = LLM(**ENGINE | options)

    def state():
        prompt = {"prompt_token_ids": [1, 5, 9, 20, 7]}
        llm.reset_prefix_cache()
        [output] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=6, detokenize=False, ignore_eos=True))
        return {"tokens": list(output.outputs[0].token_ids), "digests": llm.apply_model(digests)}

    states = [state()]
    for path in reloads:
        llm.apply_model(zero)
        reports = llm.collective_rpc(reports_of_a_reload, args=(path,))
        states.append(state() | {"reports": reports})
    return states


def parameters(models, store):
    """For models that cannot generate on a CPU: each loader's digests, right after `load_weights`."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    results = {}
    for folder in models:
        for load_format in "auto", "gpuload":
            config = EngineArgs(model=folder, load_format=load_format, **ENGINE).create_engine_config()
            with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
                if not torch.distributed.is_initialized():
                    init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
                    initialize_model_parallel()
                loader = get_model_loader(config.load_config)
                model = loader.create_model(config, config.model_config)
                zero(model)
                blank = digests(model)
                loader.load_weights(model, config.model_config)
            loaded = digests(model)
            unfilled = [name for name, _ in model.named_parameters() if loaded[name] == blank[name]]
            results.setdefault(folder, {})[load_format] = {"digests": loaded, "unfilled": unfilled}
    return results


def iterators(folder):
    """What each loader's iterator gives for a secondary source, with an expert filter and an unused tensor."""
    import hashlib

    import torch
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    results = {"imported": sorted({"gpuload.weights", "gpuload_kernels"} & set(sys.modules))}
    for load_format in "auto", "gpuload":
        loader = get_model_loader(LoadConfig(load_format=load_format))
        loader.local_expert_ids = {1, 2}
        source = DefaultModelLoader.Source(folder, None, prefix="tower.", is_unused_weight="lm_head.weight".__eq__)
        results[load_format] = {
            name: [str(tensor.dtype), tensor.shape, hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()]
            for name, tensor in loader._get_weights_iterator(source)
        }
    return results


if __name__ == "__main__":
    import vllm_cases  # vLLM pickles functions for its workers, which could not find them in `__main__`

    function, out, arguments = sys.argv[1:]
    result = getattr(vllm_cases, function)(**json.loads(arguments))
    Path(out).write_text(json.dumps(result))
