"""The JAX engine: Tunix layers and sampler, Qwix LoRA and quantization, Optax."""
