"""Graph transforms that need no gradient rules: batching, and `vmap` on flat lists."""
