"""The names and folders of the library's own packages.

A checkout has four side by side. The wheel has only `autodiff`, with the others inside it; see `hatch_build.py`.
"""

import os

_RELOCATED = __name__.startswith("autodiff.")
_ROOT = os.path.dirname(os.path.dirname(__file__))

OUR_PACKAGES = ("autodiff",) if _RELOCATED else ("autodiff", "tape", "gradients", "backends")
OUR_FOLDERS = tuple(os.path.join(os.path.dirname(_ROOT) if _RELOCATED else _ROOT, name, "") for name in OUR_PACKAGES)
