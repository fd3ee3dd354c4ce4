"""Rewrites the tables at the end of scipy.md, from the modules themselves and the calls that the tests check."""

import importlib
from pathlib import Path

from autodiff.dispatch.mirrors import DEFINED
from autodiff.numpy import _construction, _histograms, _polynomials
from autodiff.scipy.stats._univariate import DISTRIBUTIONS
from tests.common_calls import CALLS, REFUSED

PAGE, MARK = (
    Path(__file__).with_name("scipy.md"),
    "<!-- `python -m docs.scipy_table` writes the rest of this page. -->\n",
)
MODULES = [
    "numpy.polynomial", "numpy.polynomial.polynomial", "scipy.fft", "scipy.integrate", "scipy.interpolate",
    "scipy.linalg", "scipy.ndimage", "scipy.optimize", "scipy.signal", "scipy.sparse", "scipy.sparse.linalg",
    "scipy.spatial", "scipy.spatial.distance", "scipy.spatial.transform", "scipy.special", "scipy.stats",
]  # fmt: skip
BESIDES = {
    "numpy": "every function that [`ad` has](numpy.md#functions), `linalg` and `fft`, and ",
    "numpy.polynomial.polynomial": "and the like in the other five bases: ",
    "scipy.stats": "the [distributions of one variable](#distributions), and ",
}


def row(module: str, names: set[str]) -> str:
    return (
        f"| `{module}` | {BESIDES.get(module, '')}{', '.join(f'`{name}`' for name in sorted(names, key=str.lower))} |"
    )


def page() -> str:
    lines = ["", "| Module | Takes Tensors |", "|---|---|"]
    lines.append(row("numpy", {*_construction.__all__, *_histograms.__all__, *_polynomials.__all__}))
    for module in MODULES:
        importlib.import_module(f"autodiff.{module}")
        lines.append(row(module, set(DEFINED[module]) - (set(DISTRIBUTIONS) if module == "scipy.stats" else set())))
    total = sum(map(len, CALLS.values()))
    lines += [
        "",
        f"Of {total} calls that scientific scripts commonly make (`tests/common_calls.py`, chosen by this project),",
        f"{total - len(REFUSED)} have the library's value, and a gradient that agrees with finite differences of it.",
        "The others are refused.",
        "",
        "| Calls to | Differentiated | Refused |",
        "|---|---|---|",
    ]
    for group, calls in CALLS.items():
        refused = [f"`{call.partition('(')[0]}`" for call in calls if call in REFUSED]
        lines.append(f"| {group} | {len(calls) - len(refused)} of {len(calls)} | {', '.join(refused)} |")
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
