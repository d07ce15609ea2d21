"""The torch engine: transformers, PEFT and bitsandbytes."""
