"""From a GGUF as llama.cpp wrote it, back to the Hugging Face checkpoint that it came from."""
