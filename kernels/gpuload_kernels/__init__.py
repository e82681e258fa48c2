"""Triton kernels and their launchers. Only `dequantize` is public, and nothing here imports gpuload."""

from gpuload_kernels.blocks import dequantize

__all__ = ["dequantize"]
