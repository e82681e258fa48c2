"""Checkpoints as transformers models, and as folders that transformers loads."""
