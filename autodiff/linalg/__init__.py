"""Linear algebra, as in `numpy.linalg` and the Array API standard. Functions take stacks of matrices."""

from numpy.linalg import LinAlgError as LinAlgError

from autodiff.linalg.factorizations import *
from autodiff.linalg.least_squares import *
from autodiff.linalg.matrix_functions import *
from autodiff.linalg.norms import *
from autodiff.linalg.products import *
from autodiff.linalg.systems import *
