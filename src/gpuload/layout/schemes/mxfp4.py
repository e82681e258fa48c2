"""gpt-oss's experts."""

from gpuload.formats import Scheme
from gpuload.layout.schemes.layer import Config, Layer, Method, Recipe, UnsupportedError


def method(config: Config) -> Method:
    return Method(_recipe)


def _recipe(layer: Layer) -> Recipe | None:
    if not layer.last.endswith("_blocks"):
        return None
    stem = layer.last.removesuffix("_blocks")
    parts = layer.take(scales=f"{stem}_scales")
    if len(layer.codes.shape) != 4:
        raise UnsupportedError(f"its shape {list(layer.codes.shape)} is not [experts, rows, blocks, 16]")
    _, rows, blocks, _ = layer.codes.shape
    scheme = Scheme("e2m1", 4, "rows", (1, 32))
    return Recipe(layer.prefix + stem, "MXFP4", scheme, (rows, 32 * blocks), parts, batched=True, transposed=True)
