"""NumPy's and SciPy's own functions on Tensors. Each becomes ours, runs on the values, or raises."""

from autodiff.dispatch.functions import array_function
from autodiff.dispatch.ufuncs import array_ufunc
