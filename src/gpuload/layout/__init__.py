"""Names, architectures, experts and quantized groups: functions between lazy tensors."""
