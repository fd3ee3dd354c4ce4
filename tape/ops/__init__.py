"""Each op's schema, and the function that records it. Gradient rules and users call the same functions."""

from tape.ops import operators as operators
from tape.ops.arithmetic import *
from tape.ops.checks import *
from tape.ops.creation import *
from tape.ops.cumulative import *
from tape.ops.elementwise import *
from tape.ops.fft import *
from tape.ops.indexing import *
from tape.ops.linalg import *
from tape.ops.nn import *
from tape.ops.powers import *
from tape.ops.products import *
from tape.ops.reductions import *
from tape.ops.regions import *
from tape.ops.shapes import *
from tape.ops.signals import *
from tape.ops.sorting import *
from tape.ops.special import *
from tape.ops.special_scipy import *
