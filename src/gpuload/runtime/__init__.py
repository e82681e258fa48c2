"""The machine: its devices, its limits, and the native calls that torch does not offer."""
