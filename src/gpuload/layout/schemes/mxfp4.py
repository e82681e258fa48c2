"""gpt-oss's experts: `<weight>_blocks` [E, N, K / 32, 16], and `<weight>_scales` [E, N, K / 32]."""

from gpuload.layout.schemes import fp4
from gpuload.layout.schemes.layer import Recipe, StoredLayer


def recipe(layer: StoredLayer) -> Recipe | None:
    if not layer.attribute.endswith("_blocks"):
        return None
    weight = layer.attribute.removesuffix("_blocks")
    parts = layer.take_parts(scales=f"{weight}_scales")
    _, rows, blocks, _ = layer.codes.shape
    shape = (rows, blocks * fp4.MXFP4_GROUP)
    # transformers' parameter is [E, K, N].
    return Recipe(layer.prefix + weight, "MXFP4", fp4.mxfp4_scheme(), shape, parts, batched=True, transposed=True)
