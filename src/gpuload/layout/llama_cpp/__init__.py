"""From a GGUF as llama.cpp wrote it, back to the Hugging Face checkpoint that it came from.

families/       a `Family` for each architecture; family.py has that record, and the names that most share
towers.py       a `Tower` for each kind of `mmproj` file
hf_weights.py   runs a family's steps on the tensors, and translates their names; undo.py has the shared steps
hf_config.py    fills in transformers' configuration, with the functions in getters.py and rope.py
model.py        a GGUF's tensors by layer, and its settings, as steps and getters see them
"""
