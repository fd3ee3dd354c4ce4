"""`numpy.polynomial.chebyshev` with Tensors."""

from autodiff.numpy.polynomial._series import mirror_basis

mirror_basis(globals(), "cheb", "Chebyshev")
