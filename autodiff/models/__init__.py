"""Models, which are any Python objects that hold Variables: finding those, and saving and restoring them."""
