"""`numpy.polynomial.legendre` with Tensors."""

from autodiff.numpy.polynomial._series import mirror_basis

mirror_basis(globals(), "leg", "Legendre")
