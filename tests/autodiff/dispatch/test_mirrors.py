import importlib
import inspect

import numpy as np
import pytest
import scipy.constants
import scipy.stats

import autodiff as ad
from autodiff.dispatch.mirrors import stands_for


def test_a_submodule_that_we_lack_is_the_librarys_own():
    import autodiff.scipy.constants
    from autodiff.scipy.cluster.vq import kmeans
    from autodiff.scipy.constants import c

    assert autodiff.scipy.constants is scipy.constants and c == scipy.constants.c
    assert autodiff.scipy.cluster is scipy.cluster and kmeans is scipy.cluster.vq.kmeans
    assert scipy.cluster.vq.__name__ == scipy.cluster.vq.__spec__.name == "scipy.cluster.vq"
    assert autodiff.scipy.__version__ == scipy.__version__
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("autodiff.scipy.nothing")
    assert not hasattr(autodiff.scipy, "nothing")


def test_a_function_takes_the_librarys_arguments_and_refuses_the_unsupported_by_name():
    @stands_for(scipy.stats.tmean)
    def tmean(a, axis=None):
        return ad.mean(a, axis)

    x = np.arange(4.0)
    assert inspect.signature(tmean) == inspect.signature(scipy.stats.tmean)
    assert type(tmean(x)) is np.float64
    assert ad.grad(lambda x: tmean(x, None, (True, True), 0))(x).tolist() == [0.25] * 4
    assert tmean(ad.asarray(x), (1, 3)) == 2
    with pytest.raises(ad.GradientError, match="`limits`"):
        ad.grad(lambda x: tmean(x, (1, 3)))(x)
    with pytest.raises(TypeError, match="limit"):
        tmean(ad.asarray(x), limit=3)
