"""vLLM's own loader chooses the files, and the model's own `load_weights` places them, through stand-ins."""

import copy
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from gpuload import checkpoint as checkpoints
from gpuload.errors import file_error
from gpuload.lazy import Lazy, Stored
from gpuload.readers.source import Contents, read_contents
from gpuload.storage.access import Access
from gpuload.storage.collector import pause_collector

Weights = Iterator[tuple[str, torch.Tensor]]

_REPLACED = "_gpuload_replaced"  # on a model: the folder whose weights the `weights` option stands for


class ExtraConfig(NamedTuple):
    """gpuload's keys of `--model-loader-extra-config`."""

    weights: str | None = None
    variant: str | None = None
    storage_options: dict[str, Any] | None = None
    device: str = "cpu"  # as with vLLM's own loader, so that no whole tensor has to fit on the GPU
    share_reads: bool = True


class _Ordered(NamedTuple):
    """Tensors in the order in which vLLM is given them. A name may come twice."""

    names: list[str]
    tensors: list[Lazy | Stored]


class GpuloadModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's default loader, with one plan over all files in place of its iterators."""

    def __init__(self, load_config: Any) -> None:
        extras = load_config.model_loader_extra_config
        self._given_config = load_config
        self._options = ExtraConfig(**{key: extras[key] for key in ExtraConfig._fields if key in extras})

        default_config = copy.copy(load_config)
        default_config.load_format = "auto"
        default_config.model_loader_extra_config = {
            key: extras[key] for key in extras if key not in ExtraConfig._fields
        }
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
        with self._wrap_load_weights(model, model_config, config):
            super().load_weights(model, model_config)

    def reload_model(self, vllm_config: Any, model_config: Any, model: torch.nn.Module, **options: Any) -> None:
        fresh = GpuloadModelLoader(self._given_config)  # as vLLM makes one, so that no expert filter is stale
        with fresh._wrap_load_weights(model, model_config, vllm_config):
            DefaultModelLoader.reload_model(fresh, vllm_config, model_config, model, **options)

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Weights:
        """Real tensors, for the parts of vLLM that ask a single rank for some weights."""
        from gpuload.modules.through.read_ahead import ValueReader

        source = self._foreign_source(model_config, model)
        if source is None:
            yield from super().get_all_weights(model_config, model)
            return
        names, tensors = self._from_elsewhere(source, model_config, model)
        reader = ValueReader(names, tensors, torch.device("cpu"), model_config.dtype)
        try:
            for position, name in enumerate(names):
                yield name, reader.take(position)
        finally:
            reader.close()
        for secondary in getattr(model, "secondary_weights", ()):
            yield from self._get_weights_iterator(secondary)

    @contextmanager
    def _wrap_load_weights(self, model: torch.nn.Module, model_config: Any, config: Any) -> Iterator[None]:
        """vLLM calls `model.load_weights(self.get_all_weights(...))`, and its next step needs the weights."""
        load_weights: Any = model.load_weights
        own = vars(model).get("load_weights")

        def through(unread: Weights) -> Any:
            restore()
            return self._load_through(load_weights, model, model_config, config)

        def restore() -> None:
            if vars(model).get("load_weights") is through:
                del vars(model)["load_weights"]
                vars(model).update({"load_weights": own} if own else {})

        vars(model)["load_weights"] = through
        try:
            yield
        finally:
            restore()

    def _load_through(
        self, load_weights: Callable[[Weights], Any], model: torch.nn.Module, model_config: Any, config: Any
    ) -> Any:
        # Not sooner, so that other load formats do not pay for the imports.
        from gpuload.integrations.vllm.experts import Shortcut
        from gpuload.integrations.vllm.tables import TableReader
        from gpuload.modules.through.load import check_between, trace_loader
        from gpuload.runtime.devices import resolve_device
        from gpuload.transfer.call import public_call

        self.counter_before_loading_weights: float = time.perf_counter()  # vLLM logs the time since this
        ranks = get_tp_group()
        group = ranks.device_group if self._options.share_reads and ranks.world_size > 1 else None
        # One search of vLLM's heap takes as long as this load's own work. The collector still runs whenever we wait.
        with pause_collector(), public_call(False, group, None) as call:
            with call.opening():
                (names, tensors), others = self._stored_tensors(model_config, model)
            stay_on_disk = bool(config.engram_config and config.engram_config.disk_offload)
            device = resolve_device(self._options.device)
            reader = TableReader(names, tensors, device, model_config.dtype, stay_on_disk)
            shortcut = Shortcut(model)
            with trace_loader(reader, call) as trace:
                stand_ins = shortcut.stand_ins(trace, check_between(range(len(tensors)), call))
                return load_weights(itertools.chain(stand_ins, *others))

    def _foreign_source(self, model_config: Any, model: torch.nn.Module) -> str | None:
        """A GGUF or a URL, which vLLM's own loader does not take, or whatever the `weights` option names."""
        source: str = model_config.model
        if getattr(model, _REPLACED, None) == source:
            return self._options.weights
        return source if "://" in source or os.path.isfile(source) else None

    def _stored_tensors(self, model_config: Any, model: torch.nn.Module) -> tuple[_Ordered, list[Weights]]:
        """The tensors in vLLM's order. From the first source that only vLLM can read, its own iterators take over."""
        sources = list(getattr(model, "secondary_weights", ()))
        foreign = self._foreign_source(model_config, model)
        ordered = _Ordered([], []) if foreign is None else self._from_elsewhere(foreign, model_config, model)
        if foreign is None:
            primary = DefaultModelLoader.Source(
                model_config.model,
                model_config.revision,
                fall_back_to_pt=getattr(model, "fall_back_to_pt_during_load", True),
                allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
                is_unused_weight=getattr(model, "is_unused_checkpoint_weight", None),
            )
            sources.insert(0, primary)

        for number, source in enumerate(sources):
            files = self._safetensors_of(source)
            if files is None:
                return ordered, [self._get_weights_iterator(other) for other in sources[number:]]
            for file in files:  # one by one, since vLLM lets two files hold the same name
                stored = _as_stored(read_contents(file))
                names = self._wanted_names(stored)
                ordered.names.extend([source.prefix + name for name in names])
                ordered.tensors.extend([stored[name] for name in names])
        return ordered, []

    def _safetensors_of(self, source: Any) -> list[str] | None:
        _, files, are_safetensors, _ = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )
        is_torchao = self.load_config.safetensors_load_strategy == "torchao"
        if is_torchao or self._encoder_only_lm_prefixes or not are_safetensors:
            return None
        if source.is_unused_weight:
            files = weight_utils.filter_safetensors_files_by_weight_name(files, source.is_unused_weight)
        if getattr(self.load_config, "release_weight_page_cache", False):  # since 0.36
            weight_utils.record_checkpoint_files(files)
        return sorted(files, key=weight_utils._natural_sort_key)

    def _from_elsewhere(self, source: str, model_config: Any, model: torch.nn.Module) -> _Ordered:
        access = Access(storage_options=self._options.storage_options)
        contents = read_contents(source, self._options.variant, access)
        tensors = _as_stored(contents)
        if contents.origin.kind == "gguf":
            if model_config.quantization:
                cause = f"it decodes to dense weights, but vLLM expects {model_config.quantization} ones"
                raise file_error(contents.origin.blob, f"{cause}; serve it with the unquantized model's configuration")
            options = checkpoints.OpenOptions("hf", "separate", self._options.variant, access)
            tensors = checkpoints.tensors_of(checkpoints.lay_out(contents, options))

        names_by_file: dict[str, list[str]] = defaultdict(list)
        is_unused = getattr(model, "is_unused_checkpoint_weight", None)
        for name in self._wanted_names(tensors):
            if not (is_unused and is_unused(name)):
                names_by_file[_file_of(tensors[name])].append(name)
        files = sorted(names_by_file, key=weight_utils._natural_sort_key)
        names = [name for file in files for name in names_by_file[file]]
        return _Ordered(names, [tensors[name] for name in names])

    def _wanted_names(self, tensors: Mapping[str, object]) -> list[str]:
        return [name for name in sorted(tensors) if not should_skip_weight(name, self.local_expert_ids)]


def _as_stored(contents: Contents) -> Mapping[str, Lazy | Stored]:
    return {**contents.tensors, **contents.sliced}


def _file_of(tensor: Lazy | Stored) -> str:
    if isinstance(tensor, Stored):
        return tensor.blob.name
    return tensor.pieces[0].stored[0].blob.name if tensor.pieces else ""
