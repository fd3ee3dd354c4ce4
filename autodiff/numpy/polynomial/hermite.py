"""`numpy.polynomial.hermite` with Tensors."""

from autodiff.numpy.polynomial._series import mirror_basis

mirror_basis(globals(), "herm", "Hermite")
