"""`fft`, `signal` and `ndimage`: values over their many options, and slopes for one call of each kind."""

import itertools

import numpy as np
import pytest
import scipy.signal
from numpy.testing import assert_allclose

import autodiff as ad
from tests.autodiff.scipy.solver_checks import as_list, check, modules

RNG = np.random.default_rng(0)
IMAGE, LINE = RNG.normal(size=(6, 7)), RNG.normal(size=24)
BUTTER, SOS = scipy.signal.butter(3, 0.3), scipy.signal.butter(3, 0.3, output="sos")
EDGES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-wrap", "grid-constant"]
SIZES = ["full", "same", "valid"]
WAVE = IMAGE + 1j * IMAGE[::-1]

# The module, the function, its arrays, and options whose every combination is tried.
VALUES = [
    *[
        ("fft", name, [WAVE], {"type": [1, 2, 3, 4], "norm": [None, "ortho", "forward"], "n": [5, 8]})
        for name in ("dct", "idct", "dst", "idst")
    ],
    ("fft", "dctn", [IMAGE.astype("f4")], {"type": [1, 2, 3], "orthogonalize": [True, False], "norm": [None, "ortho"]}),
    ("fft", "idstn", [IMAGE], {"s": [None, (4,)], "axes": [0]}),
    ("fft", "rfft2", [IMAGE], {"workers": [2]}),
    *[
        ("signal", name, pair, {"mode": SIZES, "method": ["direct", "fft"]})
        for name in ("convolve", "correlate")
        for pair in ([WAVE, WAVE[:2, :3]], [LINE[:4], LINE[:9]])
    ],
    *[
        ("signal", name, pair, {"mode": SIZES, "boundary": ["fill", "wrap", "symm"], "fillvalue": [2]})
        for name in ("convolve2d", "correlate2d")
        for pair in ([WAVE, WAVE[:2, :3]], [IMAGE[:4, :3], IMAGE[:5, :4]])
    ],
    ("signal", "fftconvolve", [IMAGE[:1], IMAGE[:, :4]], {"mode": SIZES, "axes": [None, 1]}),
    ("signal", "lfilter", [[1.0, 2, 3, 4], [2.0, 1], IMAGE[:2]], {"axis": [0], "zi": [None, IMAGE[:3]]}),
    ("signal", "sosfilt", [SOS, IMAGE], {"zi": [None, LINE.reshape(2, 6, 2)]}),
    ("signal", "filtfilt", [*BUTTER, LINE], {"padtype": ["odd", "even", "constant", None], "padlen": [None, 3]}),
    ("signal", "sosfiltfilt", [SOS, np.outer(LINE, [1, 2])], {"axis": [0]}),
    (
        "signal",
        "savgol_filter",
        [IMAGE],
        {"window_length": [4, 5], "polyorder": [2], "deriv": [0, 1], "delta": [0.5], "mode": ["interp", "mirror"]},
    ),
    ("signal", "detrend", [IMAGE], {"axis": [0, 1], "type": ["linear", "constant"], "bp": [0, [1, 4]]}),
    ("signal", "hilbert", [IMAGE], {"axis": [0, 1], "N": [None, 10]}),
    *[
        ("signal", "resample", [x], {"num": [4, 5, 6, 10], "axis": [0, 1], "window": [None, "hann"]})
        for x in (IMAGE, WAVE)
    ],
    (
        "signal",
        "welch",
        [LINE],
        {
            "nperseg": [7, 8],
            "fs": [3],
            "scaling": ["density", "spectrum"],
            "average": ["mean", "median"],
            "nfft": [None, 9],
        },
    ),
    (
        "signal",
        "csd",
        [WAVE, IMAGE[:, :5]],
        {"nperseg": [4], "detrend": [False, "linear"], "average": ["mean", "median"]},
    ),
    ("signal", "periodogram", [IMAGE], {"axis": [0], "nfft": [None, 4, 9]}),
    ("signal", "coherence", [LINE, LINE**2], {"nperseg": [8]}),
    *[
        ("ndimage", name, [IMAGE, WAVE[:2, :3]], {"mode": EDGES, "cval": [2], "origin": [0, (-1, 1)]})
        for name in ("convolve", "correlate")
    ],
    (
        "ndimage",
        "gaussian_filter",
        [IMAGE.astype("f4")],
        {"sigma": [2.0, (0, 0.7)], "order": [0, 1, (3, 2)], "mode": ["mirror", ["wrap", "nearest"]]},
    ),
    ("ndimage", "gaussian_filter", [np.arange(20).reshape(4, 5)], {"sigma": [1]}),
    ("ndimage", "uniform_filter", [IMAGE], {"size": [4, (1, 3)], "mode": ["constant"], "cval": [1]}),
    *[
        ("ndimage", name, [IMAGE], {"mode": ["constant", ["wrap", "mirror"]], "cval": [2]})
        for name in ("laplace", "sobel", "prewitt")
    ],
    *[("ndimage", name, [IMAGE], {"sigma": [1]}) for name in ("gaussian_laplace", "gaussian_gradient_magnitude")],
    (
        "ndimage",
        "map_coordinates",
        [LINE, [[*np.arange(-50, 60, 0.5), *LINE * 20]]],
        {"order": range(6), "mode": EDGES, "cval": [2]},
    ),
    ("ndimage", "shift", [IMAGE], {"shift": [1, (0.3, -2.6)], "mode": EDGES, "order": [1, 3]}),
    ("ndimage", "zoom", [IMAGE], {"zoom": [1.7], "mode": ["mirror"], "grid_mode": [False, True]}),
    ("ndimage", "rotate", [IMAGE], {"angle": [30, 90], "reshape": [False, True]}),
    ("ndimage", "center_of_mass", [IMAGE], {}),
]


@pytest.mark.parametrize(("module", "name", "arrays", "options"), VALUES, ids=[case[1] for case in VALUES])
def test_the_values_and_dtypes_are_scipys(module, name, arrays, options):
    ours, theirs = (getattr(each, name) for each in modules(module))
    for chosen in (dict(zip(options, each)) for each in itertools.product(*options.values())):
        for a, b in zip(
            as_list(ours(*map(ad.asarray, arrays), **chosen)), as_list(theirs(*arrays, **chosen)), strict=True
        ):
            tolerance = 1e-5 if b.dtype == np.float32 else 1e-9
            assert_allclose(np.asarray(a), b, tolerance, tolerance, strict=True, err_msg=str(chosen))


SLOPES = {
    "fft.dct": lambda m, x: m.idst(m.dctn(x) ** 2, 3),
    "signal.convolve": lambda m, x: [m.convolve(x, x[:2, :3], "same"), m.fftconvolve(x, x)],
    "signal.lfilter": lambda m, x: m.lfilter(x[0, :2], [2, x[1, 0] * 1j, x[1, 1] / 3], x, zi=x[:, :2]),
    "signal.filtfilt": lambda m, x: m.filtfilt(x[0, :2], [2 + x[1, 0], 1], x, padlen=3),
    "signal.sosfilt": lambda m, x: m.sosfilt(SOS + x[:2, :6] * [1, 1, 1, 0, 0.1, 0.1], x),
    "signal.welch": lambda m, x: m.welch(m.resample(abs(m.hilbert(x)), 8), fs=x[0, 0], nperseg=4),
    "ndimage.gaussian_filter": lambda m, x: m.gaussian_filter(
        x, 1 + x[0, 0], (0, 1), radius=3, mode="constant", cval=x[1, 1]
    ),
    "ndimage.shift": lambda m, x: m.shift(x, x[0, :2], mode="nearest"),
    "ndimage.map_coordinates": lambda m, x: [
        m.map_coordinates(x, 3 + x[:2], order=k, mode=mode)
        for k, mode in [(3, "constant"), (4, "grid-wrap"), (1, "reflect")]
    ],
    "ndimage.rotate": lambda m, x: m.rotate(x, 99 * x[0, 0], reshape=False, mode="mirror"),
}


@pytest.mark.parametrize("name", SLOPES)
def test_the_slopes_are_those_of_scipys_values(name):
    check(SLOPES[name], name.partition(".")[0], IMAGE, step=1e-5)


def test_an_unsupported_argument_is_refused_by_name():
    with pytest.raises(ad.GradientError, match="`method`"):
        ad.grad(lambda x: modules("signal")[0].filtfilt(*BUTTER, x, method="gust")[0])(LINE)
    with pytest.raises(ad.GradientError, match="`sigma`"):
        ad.grad(lambda s: modules("ndimage")[0].gaussian_filter(np.arange(9), s)[0] * s)(1.0)
