"""Guards: the Python state that a function may read, so that a recording of it is never used once that has changed.

`observer` sees which functions run, `bytecode` says which variables each one uses, `search` and `objects` follow
those to all that they reach, and `snapshot` compares that with what it was. `declarations` is what we take on trust.
"""

from autodiff.guards.declarations import declare_caches, declare_constant
from autodiff.guards.guards import Guards, is_observed
from autodiff.guards.search import Scope, too_large

__all__ = ["Guards", "Scope", "declare_caches", "declare_constant", "is_observed", "too_large"]
