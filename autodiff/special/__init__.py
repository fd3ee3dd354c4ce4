"""Special functions, with the names and signatures of `scipy.special`. Most take real numbers only."""

from autodiff.special import basic, distributions, higher, orthogonal
from autodiff.special.basic import *
from autodiff.special.distributions import *
from autodiff.special.higher import *
from autodiff.special.orthogonal import *

__all__ = []
__all__ += basic.__all__
__all__ += distributions.__all__
__all__ += higher.__all__
__all__ += orthogonal.__all__
