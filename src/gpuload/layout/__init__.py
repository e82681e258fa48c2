"""Names, architectures, experts and quantized weights: functions between lazy tensors."""

from gpuload.lazy import Lazy

Tensors = dict[str, Lazy]  # by name
