"""Find a checkpoint's files, and parse and validate their headers.

locate.py        from what the user typed to the checkpoint's files
choose.py        which of a folder's files are the checkpoint; `filenames.py` says what their names mean
source.py        from those files' headers to one checkpoint's tensors and metadata
safetensors.py, gguf.py   one file's header
rank_slices.py   tensors of which several ranks each saved a slice
sidecars.py      config.json and the other JSON files beside the weights
"""
