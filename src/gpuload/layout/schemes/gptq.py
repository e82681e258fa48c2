"""auto-gptq and GPTQModel: `qweight` [K in words, N], `qzeros` [G, N in words], `scales` [G, N] and `g_idx` [K]."""

from gpuload.formats import Scheme
from gpuload.layout.schemes.configuration import group_size, setting
from gpuload.layout.schemes.layer import Config, Method, Recipe, StoredLayer, fingerprint_by_layer
from gpuload.layout.schemes.patterns import PatternTable

_WORD_BITS = 32


def method(config: Config) -> Method:
    is_from_gptqmodel = "gptqmodel" in str(config.get("meta"))
    # `dynamic` maps patterns to settings. "-:" marks layers that are left dense, which their tensors show anyway.
    dynamic = config.get("dynamic") or {}
    patterns = PatternTable([(key.removeprefix("+:").removeprefix("-:"), value) for key, value in dynamic.items()])

    def overrides_of(layer_name: str) -> Config:
        return patterns.find(layer_name) or {}

    def layer_recipe(layer: StoredLayer) -> Recipe | None:
        if layer.attribute != "qweight":
            return None
        return recipe({**config, **overrides_of(layer.name)}, layer, is_from_gptqmodel)

    fingerprint = fingerprint_by_layer(overrides_of, "qweight") if dynamic else None
    return Method(layer_recipe, fingerprint)


def recipe(config: Config, layer: StoredLayer, is_from_gptqmodel: bool = False) -> Recipe:
    is_v1 = _checkpoint_format(config) == "gptq"
    bits = setting(config, "bits", 2, 3, 4, 8)
    group = group_size(config.get("group_size", -1))
    words, outputs = layer.codes_shape()

    parts = layer.take_parts(scales="scales", zeros="qzeros")
    needs_index = config.get("desc_act") and group  # the groups are then out of order
    if needs_index or layer.has("g_idx"):
        parts["groups"] = layer.take("g_idx")
        inputs = parts["groups"].shape[0]
    else:
        inputs = words * _WORD_BITS // bits

    if config.get("sym", True):  # the zero point is known, so it shows whether the version is the configured one
        zeros_check = "mislabelled"
    elif is_v1 and not is_from_gptqmodel:  # auto-gptq cannot store a zero point of 0
        zeros_check = "wrapped"
    else:
        zeros_check = ""
    scheme = Scheme("uint", bits, packing="gptq", block=(1, group), zeros_minus_one=is_v1, zeros_check=zeros_check)
    return layer.recipe(f"GPTQ{bits}", scheme, (outputs, inputs), parts)


def _checkpoint_format(config: Config) -> str:
    """Return "gptq", which is v1, or "gptq_v2". Other layouts may have the same names and shapes, and are refused."""
    version: str = setting(config, "checkpoint_format", "gptq", "gptq_v2", default=config.get("format") or "gptq")
    setting(config, "format", version, default=version)  # its newer name, which must agree
    setting(config, "is_marlin_format", False, default=False)
    setting(config, "pack_dtype", "int32", default="int32")
    setting(config, "adapter", None)  # EoRA's low-rank correction, which lies in another file
    return version
