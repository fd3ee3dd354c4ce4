"""Running graphs. Each of these layers imports only those below it:

planner     takes each flush, and runs it op by op or finds its program
program     one flush's work, which moves from NumPy to XLA as it keeps coming back
kernels/    each op's implementations
xla/        lowering, compiling and launching
passes/     graph-to-graph rewrites; `optimise` lists those that both backends get
numpy/      the three ways to run on NumPy: op by op, by a plan, and as a generated function
devices/    their names, and copies between them
costs       the estimates that decide between the backends
registry    how kernels are registered and bound; beside it, settings, cancellation and constants
"""

from backends import kernels as kernels
