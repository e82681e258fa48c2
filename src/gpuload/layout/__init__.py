"""Names, architectures, experts and quantized weights: functions between lazy tensors."""

from gpuload.lazy import LazyTensor

Tensors = dict[str, LazyTensor]  # by name
