"""The XLA backend, for CPUs and accelerators."""
