"""auto-gptq and GPTQModel."""

from collections import ChainMap

from gpuload.formats import Scheme
from gpuload.layout.schemes.layer import Config, Layer, Method, Recipe, group_size, setting
from gpuload.layout.schemes.patterns import Patterns
from gpuload.lazy import Stored


def method(config: Config) -> Method:
    is_from_gptqmodel = "gptqmodel" in str(config.get("meta"))
    dynamic = config.get("dynamic") or {}
    overrides = list(dynamic.values())
    patterns = Patterns([pattern.removeprefix("+:").removeprefix("-:") for pattern in dynamic])

    def own_settings(layer_name: str) -> Config:
        number = patterns.first_match(layer_name)
        return {} if number is None else overrides[number]

    def layer_recipe(layer: Layer) -> Recipe | None:
        if layer.last != "qweight":
            return None
        settings = ChainMap(own_settings(layer.name), config)  # type: ignore[arg-type]
        return recipe(settings, layer, is_from_gptqmodel)

    def variation(stored: Stored) -> object:
        layer_name, _, last = stored.name.rpartition(".")
        return own_settings(layer_name) if last == "qweight" else None

    return Method(layer_recipe, variation if dynamic else None)


def recipe(config: Config, layer: Layer, is_from_gptqmodel: bool = False) -> Recipe:
    version = setting(config, "checkpoint_format", "gptq", "gptq_v2", default=config.get("format") or "gptq")
    setting(config, "format", version, default=version)
    setting(config, "is_marlin_format", False, default=False)
    setting(config, "pack_dtype", "int32", default="int32")
    setting(config, "rotation", None)
    bits = setting(config, "bits", 2, 3, 4, 8)
    group = group_size(config.get("group_size", -1))

    if layer.has("g_idx") or (config.get("desc_act") and group):
        parts = layer.take(scales="scales", zeros="qzeros", groups="g_idx")
        inputs = parts["groups"].shape[0]
    else:
        parts = layer.take(scales="scales", zeros="qzeros")
        inputs = layer.codes.shape[0] * 32 // bits

    if config.get("sym", True):
        zeros_check = "mislabelled"
    elif version == "gptq_v2" or is_from_gptqmodel:
        zeros_check = ""
    else:  # auto-gptq cannot store a zero point of 0
        zeros_check = "wrapped"
    scheme = Scheme("uint", bits, "gptq", (1, group), zeros_minus_one=version == "gptq", zeros_check=zeros_check)
    return layer.recipe(f"GPTQ{bits}", scheme, (layer.codes.shape[1], inputs), parts)
