"""The NumPy backend, which starts with no wait for a compiler."""
