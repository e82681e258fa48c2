"""From a GGUF as llama.cpp wrote it, back to the Hugging Face checkpoint that it came from.

`families/` has one record for each architecture, and `towers` one for each kind of `mmproj` file.

For the weights, `names` sorts a file's tensors into `layers`, folds in their `scales`, runs the family's steps (the
shared ones are in `undo`), and translates the names.

For the configuration, `fields` fills in transformers' fields by asking a `model`, with the help of `getters` and
`rope`. Then `keys` accounts for the `settings` that nothing asked for.
"""
