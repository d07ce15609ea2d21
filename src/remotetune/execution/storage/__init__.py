"""Files by digest, and files that appear whole."""
