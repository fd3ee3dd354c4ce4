"""`numpy.polynomial.polynomial` with Tensors."""

from autodiff.numpy.polynomial._series import mirror_basis

mirror_basis(globals(), "poly", "Polynomial", "valfromroots")
