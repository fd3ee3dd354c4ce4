"""Automatic differentiation with a tape that compiles itself. Use it as `import autodiff as ad`."""

from autodiff import shadowing as _shadowing  # first, since it explains why the rest would fail

# isort: split
from tape import collector as _collector

with _collector.paused():  # these load JAX and SciPy
    from autodiff import distributed, fft, linalg, nn, optim, random, special

from autodiff.arrays import *
from autodiff.arrays.contraction import *
from autodiff.containers.leaves import *
from autodiff.containers.trees import *  # type: ignore[assignment]  # its `ravel` takes nests, and hides NumPy's
from autodiff.debug.detect_nans import *
from autodiff.debug.explain import *
from autodiff.extend.custom_gradient import *
from autodiff.extend.define_op import *
from autodiff.extend.override_gradient import *
from autodiff.extend.register_backend import *
from autodiff.graphs import *  # type: ignore[assignment]  # its `trace` takes functions and arrays
from autodiff.interop import *
from autodiff.models.state import *
from autodiff.models.variables import *
from autodiff.pickles import *
from autodiff.runtime.cancellation import *
from autodiff.runtime.execution import *
from autodiff.runtime.sharding import *
from autodiff.segments import *
from autodiff.structured import *
from autodiff.transforms.associative_scan import *
from autodiff.transforms.checkpoint import *
from autodiff.transforms.control_flow import *
from autodiff.transforms.grad import *
from autodiff.transforms.gradient_tape import *
from autodiff.transforms.hook import *
from autodiff.transforms.jacobians import *
from autodiff.transforms.jit import *
from autodiff.transforms.linearize import *
from autodiff.transforms.vmap import *
from gradients.registry import get_gradient as get_gradient
from gradients.registry import list_ops as list_ops
from gradients.registry import op_schema as op_schema
from gradients.registry import register_gradient as register_gradient
from tape.errors import GradientError as GradientError
from tape.errors import TraceError as TraceError
from tape.recorder.tensor import Tensor as Tensor
from tape.variable import Variable as Variable

# isort: split
from autodiff import boundary as _boundary
from autodiff import wiring as _wiring
from autodiff.debug import display as _display
from autodiff.debug import hints as _hints
from autodiff.dispatch import methods as _methods
from autodiff.extend import plugins as _plugins

__all__ = _boundary.publish(__name__, ["distributed", "fft", "linalg", "nn", "optim", "random", "special"])
_hints.install(__name__)
__version__ = "0.1.0"

_plugins.load_plugins()  # last, since they use all of the above
_collector.catch_up()
