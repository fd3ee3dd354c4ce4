"""On a device the host does not wait for checks, and results are written over dead inputs. "cpu:1" is the device."""

import copy
import itertools
import signal
import sys
import threading

import numpy as np
import pytest

import autodiff as ad
from backends.devices import unchecked
from backends.passes import stages
from backends.xla import executable
from tape.ops import checked
from tests.probes import counting, next_line

DEVICE = "cpu:1"
RNG = np.random.default_rng(0)
START, X, LABELS = RNG.normal(size=(1024, 160)) / 16, RNG.normal(size=(4, 1024)), np.array([0, 5, 159, 5])


@pytest.fixture(autouse=True)
def on_xla():
    with ad.execution("xla"):
        yield


def there(x, device=DEVICE):
    return ad.asarray(x, device=device).block_until_ready()


def address(x):
    data = x.block_until_ready()._value.data
    return (data.array if type(data) is unchecked.Unchecked else data).unsafe_buffer_pointer()


def flush():
    (ad.asarray(0.0) + 1).item()


class Training:
    def __init__(self, device=DEVICE):
        self.w, self.x, self.device = ad.Variable(START, device=device), there(X, device), device
        self.optimiser = ad.optim.Adam([self.w], 0.01)

    def steps(self, count, labels=LABELS):
        loss = None
        for _ in range(count):
            with ad.GradientTape() as tape:
                placed = ad.asarray(labels, device=self.device)
                loss = ad.mean(ad.nn.sparse_softmax_cross_entropy(self.x @ self.w, placed))
            self.optimiser.step(tape.gradient(loss, [self.w]))
        return loss


def on_numpy(count):
    with ad.execution("numpy"):
        training = Training("cpu")
        training.steps(count)
        return training.w.numpy()


@pytest.fixture
def waits(monkeypatch):
    """The arrays of a device that the host has asked for."""
    found, asarray = [], np.asarray

    def spying(x, *args, **kwargs):
        if hasattr(x, "devices") and {device.id for device in x.devices()} != {0}:
            found.append(x.shape)
        return asarray(x, *args, **kwargs)

    monkeypatch.setattr(np, "asarray", spying)
    return found


@pytest.mark.parametrize("device", [DEVICE, "cpu:1+cpu:2"])
def test_a_loop_with_labels_waits_for_nothing(device, waits):
    training = Training(device)
    with counting() as added:
        training.steps(10)
    assert (waits, added.numpy_runs) == ([], 0)
    np.testing.assert_allclose(training.w, on_numpy(10), rtol=1e-9)


def test_the_count_of_steps_never_goes_through_the_device():
    training = Training()
    training.steps(3)
    assert training.optimiser.steps.item() == 3
    assert isinstance(training.optimiser.steps._value.data, np.ndarray | np.generic)


def test_the_checks_behind_an_array_stay_few():
    training = Training()
    training.steps(100)
    flush()
    assert 0 < len(training.w._value.data.checks) <= unchecked.MAX_UNREAD


@pytest.mark.parametrize("later", [0, 3, 50])
def test_a_bad_label_raises_at_a_read_of_what_it_reached_however_late(later):
    training, other = Training(), Training()
    before = training.steps(3)
    bad = training.steps(1, np.array([0, 160, 1, 2]))
    for _ in range(later):
        training.steps(1)
        other.steps(1)
    for spoiled in (bad, training.w, training.w.to_device("cpu"), training.w.to_device("cpu:2") + 1):
        for read in (spoiled.numpy, spoiled.block_until_ready):
            with pytest.raises(IndexError, match=r"label 160 .* size 160 .*test_running_ahead.py:\d+"):
                read()
    assert before.item() > 0 and training.optimiser.steps.item() == 4 + later
    np.testing.assert_allclose(other.w, on_numpy(later), rtol=1e-9)


def test_each_result_answers_only_for_its_own_checks_and_those_of_its_inputs():
    x, good, low, high = there([1.0, 2.0]), there([1, 0]), there([-3, 0]), there(np.array([2**63 + 1], "uint64"))
    line = next_line()
    a, b, c, d = x[good], x[low], x[high], x + 1
    flush()
    e, f, g = a * d, a + b, x[good] + d
    assert (a.tolist(), d.tolist(), e.tolist(), g.tolist()) == ([2, 1], [2, 3], [4, 3], [4, 4])
    for spoiled, index in [(b, -3), (f, -3), (c, 2**63 + 1)]:
        with pytest.raises(IndexError, match=f"index {index} is out of bounds") as raised:
            spoiled.numpy()
        assert line in str(raised.value)


def test_a_condition_on_values_is_reported_late_too():
    x = there([1.0, -2.0])
    good, bad, empty = (checked(y, y > low, "too low") for y, low in [(x, -3), (x, 0), (x[:0], 0)])
    assert (good.tolist(), empty.tolist()) == ([1, -2], [])
    assert type(bad._value.data) is unchecked.Unchecked
    with pytest.raises(ValueError, match="too low"):
        bad.numpy()


def test_made_up_values_reach_no_print_no_loop_and_no_other_backend(capsys):
    bad = there([0.0, 2.0])[there(2)]
    flush()
    assert type(bad._value.data) is unchecked.Unchecked
    ad.jit(lambda x: ad.debug_print("{}", x))(bad)
    endless = ad.jit(lambda x: ad.while_loop(lambda x: x < 1, lambda x: x * 2, x))(bad)
    with ad.execution("numpy"):
        plain = bad + 1
    for spoiled in (endless, plain, ad.linalg.inv(bad.reshape(1, 1)), copy.copy(bad)):
        with pytest.raises(IndexError):
            spoiled.numpy()
    assert capsys.readouterr().out == ""


def test_a_check_that_numpy_must_settle_keeps_the_inputs():
    w, singular = ad.Variable(START, device=DEVICE), there(np.zeros((2, 2)))
    w.block_until_ready().assign_add(1)
    bad = ad.linalg.inv(singular)
    np.testing.assert_array_equal(w, START + 1)
    with pytest.raises(np.linalg.LinAlgError):
        bad.numpy()


@pytest.mark.parametrize("view", [lambda w: None, lambda w: w.T, lambda w: w[0]], ids=["no view", "transposed", "row"])
def test_a_training_loop_keeps_its_arrays_where_they_are(view):
    training = Training()
    _kept = view(training.w)
    state, seen = [training.w, *training.optimiser.slots[0]], []
    training.steps(3)
    for _ in range(4):
        seen.append(list(map(address, state)))
        training.steps(1)
    assert seen == seen[:1] * 4


HOLDERS = {
    "a tensor": ad.stop_gradient,
    "a Variable": ad.Variable,
    "a copy": copy.copy,
    "a NumPy view": lambda w: np.asarray(w, copy=False),
    "a copy on the host": lambda w: w.to_device("cpu").block_until_ready(),
    "a group": lambda w: ad.shard(w, ["cpu:1", "cpu:2"], None).block_until_ready(),
    "a result of jit": ad.jit(lambda w: w),
}


@pytest.mark.parametrize("name", HOLDERS)
@pytest.mark.parametrize("late_check", [False, True])
def test_an_update_leaves_whatever_shares_the_old_array_whole(name, late_check):
    w, index = ad.Variable(START, device=DEVICE), there(0) if late_check else 0
    for step in range(3):
        held = HOLDERS[name](w.block_until_ready())
        flush()
        w.assign_add(there([1.0])[index]).block_until_ready()
        np.testing.assert_allclose(held, START + step, rtol=1e-12)


VIEWS = {
    "transposed": lambda w: w.T,
    "rows": lambda w: w[1:],
    "whole": lambda w: w[...],
    "flat": lambda w: w.reshape(-1),
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("computed", [False, True])
def test_a_view_follows_updates_in_place_and_keeps_what_assign_replaces(name, computed):
    w, expected = ad.Variable(START, device=DEVICE).block_until_ready(), START.copy()
    for _ in range(2):
        view, expected_view = VIEWS[name](w), VIEWS[name](expected)
        if computed:
            view.block_until_ready()
        view *= 2
        expected_view *= 2
        w.block_until_ready().assign_add(1).block_until_ready()  # the view is now stale, and is not read
        expected += 1
        w.assign(w - 3).block_until_ready().assign_add(1).block_until_ready()
        expected = expected - 3 + 1
        np.testing.assert_array_equal(view, expected_view)
        np.testing.assert_array_equal(w, expected)


def test_an_update_leaves_the_old_values_that_a_tape_or_a_pullback_will_read():
    w = ad.Variable(START, device=DEVICE).block_until_ready()
    with ad.GradientTape() as tape:
        loss = ad.sum(ad.sin(w.T))
    w.assign_add(1).block_until_ready()
    _, pullback = ad.vjp(lambda x: ad.sum(ad.sin(x)), w)
    w.assign_add(1).block_until_ready()
    np.testing.assert_allclose(tape.gradient(loss, w), np.cos(START), atol=1e-12)
    np.testing.assert_allclose(pullback(1.0)[0], np.cos(START + 1), atol=1e-12)


def test_an_array_that_came_from_the_host_or_a_group_leaves_its_source_whole():
    for source in (there(START, "cpu"), ad.shard(START, ["cpu:1", "cpu:2"], None).block_until_ready()):
        w = source.to_device(DEVICE).block_until_ready()
        w += 1
        np.testing.assert_array_equal(w, START + 1)
        np.testing.assert_array_equal(source, START)


def test_an_undeclared_check_turns_donation_off():
    x = there(np.full((512, 512), 2))
    x = x**5 + 1
    assert x.max().item() == 33


def test_a_stage_that_cannot_start_after_a_donation_loses_nothing(monkeypatch):
    monkeypatch.setattr(stages, "MAX_STAGE", 70)
    w, index, call = ad.Variable(START, device=DEVICE).block_until_ready(), there(1), executable.Executable.__call__
    launches = itertools.count()

    def out_of_memory(self, inputs):
        if next(launches) == 1:
            raise MemoryError("out of memory")
        return call(self, inputs)

    monkeypatch.setattr(executable.Executable, "__call__", out_of_memory)
    w.assign_add(1)
    y = w
    for _ in range(30):
        y = y + y[index] * 0
    with pytest.raises(MemoryError):
        y.numpy()
    np.testing.assert_array_equal([w, y], [START + 1] * 2)


def interrupted(function, point):
    """Call a function with a Ctrl-C at the start or end of its `point`th call in the backends. True if that came."""
    points = itertools.count()

    def hook(frame, event, argument):
        if "/backends/" in frame.f_code.co_filename or frame.f_code.co_filename.endswith("pending.py"):
            if event != "c_call" and next(points) == point:
                raise KeyboardInterrupt

    sys.setprofile(hook)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_at_any_point_of_an_update_in_place_loses_nothing():
    w, one, index = ad.Variable(np.zeros((512, 512)), device=DEVICE), there([1.0]), there(0)
    for _ in range(2):
        w.assign_add(one[index]).block_until_ready()
    for point in itertools.count():
        w.assign_add(one[index])
        if not interrupted(w.block_until_ready, point):
            break
        assert (w.numpy() == point + 3).all()
    assert point > 10


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_a_signal_handler_can_read_what_is_being_updated_in_place(monkeypatch):
    w, call, saved = ad.Variable(START, device=DEVICE).block_until_ready(), executable.Executable.__call__, []
    handling = threading.Event()

    def signalled(self, inputs):
        assert threading.current_thread() is not threading.main_thread()
        results = call(self, inputs)
        while not handling.wait(0.01):  # a signal that comes just before the main thread blocks does not wake it
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return results

    monkeypatch.setattr(executable.Executable, "__call__", signalled)
    previous = signal.signal(signal.SIGUSR1, lambda *_: handling.is_set() or handling.set() or saved.append(w.numpy()))
    try:
        w.assign_add(1).block_until_ready()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    np.testing.assert_array_equal([*saved, w], [START + 1] * 2)


@pytest.mark.parametrize("view", [lambda x, i: x.T, lambda x, i: x[i, 0], lambda x, i: x.reshape(-1)[i : i + 3]])
def test_a_view_or_slice_of_a_large_array_is_soon_made_on_its_device(view):
    values = np.arange(2.0**20).reshape(1024, 1024)
    x = there(values)
    with ad.execution("auto"), counting() as added:
        for i in range(12):
            np.testing.assert_array_equal(view(x, i), view(values, i))
    assert added.numpy_runs <= 3
