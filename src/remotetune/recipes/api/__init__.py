"""The functions of `recipes.__all__`."""
