"""Writes a model or an adapter for llama.cpp and Ollama. Only `writer` needs the gguf package."""
