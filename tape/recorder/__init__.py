"""Lazy recording: Tensors, each thread's log of pending ops, its listeners, and tracing."""
