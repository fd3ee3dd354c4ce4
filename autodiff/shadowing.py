"""In a checkout, our lower packages have plain names that a user's file can hide. This says so at import."""

import importlib.util
from pathlib import Path


def _check() -> None:
    root = Path(__file__).resolve().parent.parent
    for name in ("tape", "gradients", "backends"):
        spec = importlib.util.find_spec(name)
        if spec is not None and (spec.origin is None or Path(spec.origin).resolve() != root / name / "__init__.py"):
            culprit = spec.origin or next(iter(spec.submodule_search_locations or ()), name)
            raise ImportError(
                f"{culprit} hides the package {name!r}, which is part of autodiff. Rename it, or install "
                "autodiff without --editable, and restart Python."
            )


if not Path(__file__).with_name("_tape").is_dir():  # the wheel has them inside this package
    _check()
