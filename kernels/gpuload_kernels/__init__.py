"""Triton kernels and their launchers. Nothing here imports gpuload."""

from .blocks import dequantize

__all__ = ["dequantize"]
