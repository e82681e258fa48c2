"""A transformers tokenizer from a GGUF's metadata. `build` makes it from a `vocabulary` and one of the `algorithms`."""
