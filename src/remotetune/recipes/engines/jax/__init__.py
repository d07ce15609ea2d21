"""The JAX engine: Tunix layers, Qwix LoRA and quantization, Optax."""
