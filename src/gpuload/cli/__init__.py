"""The gpuload command."""
