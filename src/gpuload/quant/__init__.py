"""Packed weights and their decoders."""
