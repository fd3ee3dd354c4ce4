import threading

import numpy as np
import pytest

import autodiff as ad


def test_callbacks_run_once_in_order_unless_removed():
    token, calls = ad.CancellationToken(), []
    handles = [token.register(lambda n=n: calls.append(n)) for n in range(3)]
    assert token.unregister(handles[1]) and not token.unregister(handles[1]) and not token.cancelled
    token.cancel()
    token.cancel()
    token.register(lambda: calls.append("late"))
    assert calls == [0, 2, "late"] and token.cancelled and not token.unregister(handles[0])


def test_a_callback_that_raises_stops_no_other():
    token, calls = ad.CancellationToken(), []
    token.register(lambda: 1 / 0)
    token.register(lambda: calls.append(1))
    with pytest.raises(ZeroDivisionError):
        token.cancel()
    assert calls == [1] and token.cancelled


@pytest.mark.parametrize("mode", ["auto", "numpy", "xla"])
@pytest.mark.parametrize("size", [2, 100_000])
def test_cancelled_work_does_not_start_and_can_be_done_later(mode, size):
    token, w = ad.CancellationToken(), ad.Variable(np.ones(size))
    double = ad.jit(lambda x: 2 * x)
    with ad.execution(mode):
        with ad.cancellable(token):
            assert double(w)[0].item() == 2
            token.cancel()
            w += 1
            y, before = w * 3, ad.counters()
            for attempt in (y.numpy, lambda: double(y), lambda: ad.grad(ad.sum)(y)):
                with pytest.raises(ad.Cancelled):
                    attempt()
            assert ad.counters() == before
        assert (w[0].item(), y[0].item()) == (2, 6)


def test_it_is_noticed_between_numpy_ops_and_writes_in_place_are_undone(registry):
    token, calls = ad.CancellationToken(), []

    @ad.define_op("Trip", elementwise=True, host=True)
    def trip(xp, x):
        if x.size > 2:
            calls.append(token.cancel())
        return x

    with ad.execution("numpy"):
        w = ad.Variable(ad.arange(50_000.0) * 1).block_until_ready()
        with pytest.raises(ad.Cancelled), ad.cancellable(token):
            w[3] = w[3] + 10
            y = trip(trip(w) + 1)
        assert len(calls) == 1
        assert (w[3].item(), y[3].item()) == (13, 14)


def test_another_thread_stops_an_endless_loop_which_is_then_forgotten(registry):
    token, running = ad.CancellationToken(), threading.Event()
    signal = ad.define_op("Signal", elementwise=True, host=True)(lambda xp, x: (x.ndim or running.set(), x)[1])
    endless = ad.jit(lambda x: ad.while_loop(lambda x: x > 0, lambda x: signal(x) + 1, x))
    other = []

    def stop():
        running.wait(60)
        token.cancel()
        other.append((ad.ones(2) + 1).tolist())  # the token is not this thread's

    (canceller := threading.Thread(target=stop)).start()
    with ad.execution("numpy"), pytest.raises(ad.Cancelled) as caught, ad.cancellable(token):
        ad.value_and_grad(lambda w: w * endless(1.0))(1.0)
    canceller.join()
    assert (ad.ones(500_000) + 1)[0].item() == 2 and other == [[2, 2]] and caught.value


def test_a_cancelled_training_loop_resumes_as_if_it_had_not_stopped(backend):
    def train(cancel_at):
        w, token = ad.Variable([1.0, -2.0]), ad.CancellationToken()
        optimiser = ad.optim.Adam([w], 0.1)
        step = lambda: optimiser.step([ad.grad(lambda w: ad.sum(w**4))(w)])
        with pytest.raises(ad.Cancelled), ad.cancellable(token), ad.cancellable(ad.CancellationToken()):
            for index in range(9):
                if index == cancel_at:
                    token.cancel()
                step()
        assert optimiser.steps.item() == cancel_at
        for _ in range(5 - cancel_at):
            step()
        return w.tolist()

    assert train(1) == pytest.approx(train(4), rel=1e-12)
