"""`numpy.polynomial.hermite_e` with Tensors."""

from autodiff.numpy.polynomial._series import mirror_basis

mirror_basis(globals(), "herme", "HermiteE")
