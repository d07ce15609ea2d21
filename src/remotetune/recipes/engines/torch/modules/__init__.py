"""What takes the place of passes that transformers and PEFT have for parts of a layer."""
