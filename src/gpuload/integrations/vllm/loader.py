"""vLLM's own loader chooses the files, and gpuload streams them. Written against vLLM 0.35."""

import copy
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.platforms import current_platform

from gpuload import checkpoint as checkpoints
from gpuload.checkpoint import Checkpoint, origin_of, with_tensors
from gpuload.errors import fault

Weights = Iterator[tuple[str, torch.Tensor]]

_REPLACED = "_gpuload_replaced"  # on a model: the folder whose weights the `weights` option stands for


class Options(NamedTuple):
    """gpuload's keys of `--model-loader-extra-config`."""

    weights: str | None = None
    variant: str | None = None
    storage_options: dict[str, Any] | None = None
    device: str | None = None
    share_reads: bool = True


class GpuloadModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's default loader, with gpuload in place of its iterators over files."""

    def __init__(self, load_config: Any) -> None:
        extras = load_config.model_loader_extra_config
        self._given_config = load_config
        self._options = Options(**{key: extras[key] for key in Options._fields if key in extras})
        # Only while every rank is known to be loading. vLLM also asks single ranks for weights.
        self._is_collective = False

        default_config = copy.copy(load_config)
        default_config.load_format = "auto"
        default_config.model_loader_extra_config = {key: extras[key] for key in extras if key not in Options._fields}
        super().__init__(default_config)

    def download_model(self, model_config: Any) -> None:
        if self._options.weights is None:
            super().download_model(model_config)

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        # The option names the served model's weights: not a draft model's, nor those of a later reload from elsewhere.
        config = get_current_vllm_config()
        served = config.model_config
        if config.speculative_config:
            served = config.speculative_config.target_model_config
        if self._options.weights is not None and model_config.model == served.model:
            setattr(model, _REPLACED, served.model)
        self._is_collective = True
        try:
            super().load_weights(model, model_config)
        finally:
            self._is_collective = False

    def reload_model(self, *args: Any, **options: Any) -> None:
        fresh = GpuloadModelLoader(self._given_config)  # as vLLM makes one, so that no expert filter is stale
        fresh._is_collective = True
        DefaultModelLoader.reload_model(fresh, *args, **options)

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Weights:
        source = model_config.model
        if getattr(model, _REPLACED, None) == source:
            source = self._options.weights
        elif "://" not in source and not os.path.isfile(source):
            yield from super().get_all_weights(model_config, model)
            return
        yield from self._from_elsewhere(source, model_config, getattr(model, "is_unused_checkpoint_weight", None))
        for secondary in getattr(model, "secondary_weights", ()):
            yield from self._get_weights_iterator(secondary)

    def _get_weights_iterator(self, source: Any) -> Weights:
        _, files, are_safetensors, _ = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        is_torchao = self.load_config.safetensors_load_strategy == "torchao"
        if is_torchao or self._encoder_only_lm_prefixes or not are_safetensors:
            yield from super()._get_weights_iterator(source)
            return
        for file in sorted(files):  # one by one, since vLLM lets two files hold the same name
            stored = checkpoints.open(file, names="stored")
            for name, tensor in self._stream(stored, None, source.is_unused_weight):
                yield source.prefix + name, tensor

    def _from_elsewhere(self, source: str, model_config: Any, is_unused: Any) -> Weights:
        """A GGUF or a URL, which vLLM's own loader does not take."""
        options: dict[str, Any] = {"variant": self._options.variant, "storage_options": self._options.storage_options}
        stored = checkpoints.open(source, names="stored", **options)
        if origin_of(stored).kind != "gguf":
            yield from self._stream(stored, None, is_unused)
            return
        if model_config.quantization:
            cause = f"it decodes to dense weights, but vLLM expects {model_config.quantization} ones"
            raise fault(origin_of(stored).blob, f"{cause}; serve it with the unquantized model's configuration")

        # Dense tensors keep their dtype, since vLLM holds a few parameters in float32.
        converted = checkpoints.open(source, names="hf", experts="separate", **options)
        dense = {name: tensor for name, tensor in converted.items() if tensor.stored_as.kind == "dense"}
        quantized = {name: tensor for name, tensor in converted.items() if name not in dense}
        yield from self._stream(with_tensors(converted, dense), None, is_unused)
        yield from self._stream(with_tensors(converted, quantized), model_config.dtype, is_unused)

    def _stream(self, checkpoint: Checkpoint, dtype: torch.dtype | None, is_unused: Any) -> Weights:
        from gpuload.weights import stream  # not sooner, so that other load formats do not pay for the import

        def is_wanted(name: str) -> bool:
            if is_unused and is_unused(name):
                return False
            return not should_skip_weight(name, self.local_expert_ids)

        # vLLM logs the time since this.
        self.counter_before_loading_weights: float = self.counter_before_loading_weights or time.perf_counter()
        wanted = with_tensors(checkpoint, {name: tensor for name, tensor in checkpoint.items() if is_wanted(name)})
        device = self._options.device or ("cuda" if current_platform.is_cuda_alike() else "cpu")
        # With an expert filter, each rank wants tensors of its own.
        shares = self._is_collective and self._options.share_reads and self.local_expert_ids is None
        group = get_tp_group().device_group if shares else None
        return stream(wanted, device, dtype, progress=False, group=group)
