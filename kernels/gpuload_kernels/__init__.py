"""Triton kernels and their launchers. Nothing here imports gpuload."""

from gpuload_kernels.blocks import dequantize

__all__ = ["dequantize"]
