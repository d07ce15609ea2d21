"""What a layer is made of, besides what Tunix gives."""
