"""The wheel has one top-level name, and works beside a user's modules that are named as our lower packages are."""

import os
import shutil
import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from tests.probes import ROOT

SAMPLE = ["test_python_meaning.py", "autodiff/test_notebook_habits.py"]
SCRIPT = """
import pickle, sys
import autodiff as ad
import backends, gradients, tape

assert "installed" in ad.__file__ and tape.mine and backends.mine
f = ad.jit(gradients.scaled)
assert f(1.0) == 2
gradients.scale = 3
assert f(1.0) == 3, "jit took the user's module for ours"
with open("old.pickle", "rb") as file:
    objects = pickle.load(file)
assert objects["loop"](1.0) == 8 and ad.grad(lambda x: x * objects["scalar"])(1.0) == 2.5
assert pickle.loads(pickle.dumps(objects))["params"]["z"].trainable
"""


def test_the_installed_wheel(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0] for name in archive.namelist() if ".dist-info" not in name} == {"autodiff"}
        archive.extractall(tmp_path / "installed")
    project = tmp_path / "project"
    shutil.copytree(ROOT / "tests", project / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    (project / "backends").mkdir()
    for name in ("tape.py", "backends/__init__.py"):
        (project / name).write_text("mine = True")
    (project / "gradients.py").write_text("scale = 2\ndef scaled(x): return scale * x")

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=project, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    run("-m", "autodiff", "migrate", "tests/stored/objects-64fb67c-protocol5.pickle", "-o", "old.pickle")
    run("-c", SCRIPT)
    sample = [f"tests/{name}" for name in SAMPLE]
    run("-m", "pytest", "-q", "--import-mode=importlib", "-k", "not rule", *sample)
