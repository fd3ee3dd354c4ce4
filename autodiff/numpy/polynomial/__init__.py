"""`numpy.polynomial` with Tensors: evaluation, derivatives, integrals and fits, in every basis."""

from autodiff.dispatch.mirrors import mirror
from autodiff.numpy.polynomial import chebyshev, hermite, hermite_e, laguerre, legendre, polynomial

_classes = {
    name: getattr(module, name)
    for module, name in [
        (chebyshev, "Chebyshev"), (hermite, "Hermite"), (hermite_e, "HermiteE"), (laguerre, "Laguerre"),
        (legendre, "Legendre"), (polynomial, "Polynomial"),
    ]
}  # fmt: skip
globals().update(_classes)
mirror(__name__, _classes)
