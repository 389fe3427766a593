"""A causal language model as llama.cpp and Ollama run it: one GGUF file, and a Modelfile."""
