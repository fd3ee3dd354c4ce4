"""Graph transforms that need no gradient rules: batching and loop-invariant hoisting."""
