"""Tokens times a packed weight, which is decoded in registers and never written out. `plans.multiply` is the way in."""
