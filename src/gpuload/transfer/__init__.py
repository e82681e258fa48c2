"""From files to tensors. The only user of CUDA streams.

Planning is integers alone: `targets`, `forms`, `plan`, `windows` and `schedule`. The `executor` then hands each window
to a `lane`, which fetches it and decodes it. docs/architecture.md defines the words.
"""
