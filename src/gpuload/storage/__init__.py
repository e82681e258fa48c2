"""Where a checkpoint's bytes are read from. Nothing outside this package reads a checkpoint by its path.

store.py       the protocol that every store follows
local.py       a folder on a file system; `mounts.py` says which file system that is
memory.py      bytes in memory
remote/        buckets and web servers; `urls.py` makes the store for a URL
hub.py         the Hugging Face Hub's commits and cache
waiting.py     waits that Ctrl-C can end
"""
