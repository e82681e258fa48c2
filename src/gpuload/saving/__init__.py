"""From tensors to a checkpoint on disk that works.

weight_maps.py   `WeightMap.save`: which tensors, metadata and sidecars a weight map becomes
config_json.py   config.json, made true of the weights that are written
destination.py   what the files are called, and which earlier ones they replace
writing.py       the files themselves, one shard in memory at a time
replacing.py     the scratch folder that they are written to, while other saves may run
switching.py     the one step that puts them in the place of the old files
disk.py          syncing and locking
"""
