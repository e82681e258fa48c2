"""From files to tensors. The only user of CUDA streams. docs/contributing/architecture.md defines the words.

`plan` says which bytes go where, `group` shares them among ranks, and `run` moves them.
"""
