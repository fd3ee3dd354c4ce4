"""Two processes. JAX cannot be told to keep its collectives on loopback, so they get a network with nothing else."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import autodiff as ad
from tests.probes import ROOT

UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]

# Runs in the namespace: it brings loopback up, starts the workers, and reports how each ended.
LAUNCHER = """
import fcntl, json, socket, struct, subprocess, sys, tempfile

SET_FLAGS, UP = 0x8914, 0x41
try:
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as probe:
        fcntl.ioctl(probe, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
except (AssertionError, OSError):
    sys.exit(77)
logs = [tempfile.TemporaryFile("w+") for _ in range(4)]
workers = [
    subprocess.Popen([sys.executable, "-c", sys.argv[1], str(i)], stdout=logs[i], stderr=logs[2 + i]) for i in range(2)
]
try:
    codes = [worker.wait(120) for worker in workers]  # the limit only turns a hang into a failure
finally:
    for worker in workers:
        worker.kill()
texts = [log.seek(0) or log.read() for log in logs]
print(json.dumps(list(zip(codes, texts[:2], texts[2:]))))
"""

LOOP = """
import numpy as np
import autodiff as ad

def train(place, each_step=lambda step, w: None, steps=3):
    rng, w = np.random.default_rng(0), ad.Variable(np.ones(3))
    optimiser = ad.optim.Adam([w], 0.1)
    for step in range(steps):
        x = place(rng.normal(size=(8, 3)))
        with ad.GradientTape() as tape:
            loss = ad.mean(ad.tanh(x @ w) ** 2)
        optimiser.step([tape.gradient(loss, w)])
        each_step(step, w)
    return [*w.tolist(), loss.item()]
"""

CONNECT = """
import json, os, sys
rank = int(sys.argv[1])
ad.distributed.initialize("127.0.0.1:8476", 2, rank)
spread = lambda x: ad.shard(x, ad.devices())
"""


def two_processes(script, devices_each):
    """Each one's exit status, output and errors."""
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made here")
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_NUM_CPU_DEVICES": str(devices_each), "JAX_PLATFORMS": "cpu"}
    command = [*UNSHARE, sys.executable, "-c", LAUNCHER, LOOP + CONNECT + script]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("the network namespace does not have loopback alone")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_same_loop_trains_across_processes():
    script = """
def log(step, w):
    if rank == 0:
        ad.sum(w * w).item()  # work on the host need not be the same in each
x = (spread(np.arange(8.0)) * 2).block_until_ready()
try:
    x[spread(np.array([0, 1, 2, 8]))].numpy()
except IndexError:
    facts = [ad.devices(), ad.distributed.process_id(), ad.shard_shapes(x), x.tolist(), x.to_device("cpu").tolist()]
print(json.dumps([train(spread, log), *facts]))
"""
    names, scope = ["cpu:0@0", "cpu:1@0", "cpu:0@1", "cpu:1@1"], {}
    exec(LOOP, scope)
    for rank, (status, output, errors) in enumerate(two_processes(script, 2)):
        assert status == 0, errors
        trained, *facts = json.loads(output.splitlines()[-1])
        np.testing.assert_allclose(trained, scope["train"](ad.asarray), rtol=1e-12)
        assert facts == [names, rank, {name: [2] for name in names}, *[list(range(0, 16, 2))] * 2]


@pytest.mark.parametrize(("lost", "how"), [(0, "os.kill(os.getpid(), 9)"), (1, "1 / 0")], ids=["killed", "raises"])
def test_losing_a_process_gives_the_other_an_error(lost, how):
    script = f"""
def stop(step, w):
    w.numpy()
    if step == 1:
        print("training", flush=True)
        if rank == {lost}:
            {how}
train(spread, stop, steps=10**9)
"""
    status, output, errors = two_processes(script, 1)[1 - lost]
    assert status != 0 and "training" in output, errors
    assert any(word in errors.lower() for word in ("connection", "unavailable", "heartbeat")), errors


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("127.0.0.1", 2, 0), ValueError, "host:port"),
        (("127.0.0.1:8476", 2, 2), ValueError, "process_id"),
        (("127.0.0.1:8476", 2, 0), RuntimeError, "right after the imports"),
    ],
)
def test_a_bad_or_late_call_is_refused_before_any_connection(arguments, error, message, monkeypatch):
    monkeypatch.setattr("jax.distributed.initialize", lambda *args, **kwargs: pytest.fail("it tried to connect"))
    assert ad.devices() and (ad.distributed.process_id(), ad.distributed.process_count()) == (0, 1)
    with pytest.raises(error, match=message):
        ad.distributed.initialize(*arguments)
