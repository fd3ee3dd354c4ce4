import inspect
import pydoc
import re

import pytest

import autodiff as ad
from autodiff.debug import hints


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("x.sum().backward()", "tape.gradient"),
        ("w.grad", "tape.gradient"),
        ("w.grad = None", "never stored"),
        ("x.requires_grad = True", "ad.Variable"),
        ("x.detach()", "ad.stop_gradient"),
        ("x.at[0].set(1)", "x[i] = v"),
        ("x.exp()", "ad.exp(x)"),
        ("(w - 1).assign(x)", "w -= step"),
        ("ad.optim.Adam([w]).zero_grad()", "leave it out"),
        ("ad.no_grad()", "stop_recording"),
        ("ad.logsumexp(x)", "ad.special.logsumexp"),
        ("ad.nn.tanh(x)", "ad.tanh"),
        ("ad.nn.Linear(2, 3)", "ad.Variables"),
        ("ad.random.PRNGKey(0)", "default_rng"),
        ("ad.random.gamma(2.0)", "rng.gamma"),
        ("ad.random.default_rng(0).multinomial(3)", "rng.categorical"),
        ("ad.optim.RMSprop([w])", "optax.rmsprop"),
        ("ad.optim.SGD([w], 0.1).state_dict()", "ad.save_state"),
        ("ad.nn.interpolate(x)", "ad.nn.resize"),
        ("x.register_hook(print)", "ad.hook"),
    ],
)
def test_a_foreign_name_says_what_to_type(typed, advice):
    with pytest.raises(AttributeError, match=re.escape(advice)) as caught:
        exec(typed, {"ad": ad, "x": ad.ones(3), "w": ad.Variable([1.0])})
    assert str(caught.traceback[-1].path) == "<string>"


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: ad.ones(3).sum(dim=0), "'dim'. Use axis="),
        (lambda: ad.asarray(1.0, requires_grad=True), "ad.Variable"),
        (lambda: ad.optim.Adam([ad.Variable(1.0)], lr=0.1), "learning_rate="),
    ],
)
def test_a_foreign_keyword_says_what_to_type(call, advice):
    with pytest.raises(TypeError, match=advice):
        call()


def test_other_libraries_see_no_foreign_names():
    x = ad.ones((2, 2))
    for name in ("detach", "at", "data", "requires_grad", "to", "assign"):
        assert not hasattr(x, name) and not hasattr(ad.Tensor, name) and name not in dir(x)
    assert "assign" in dir(ad.Variable(x)) and "sum" in dict(inspect.getmembers(x))
    assert "block_until_ready" in pydoc.plain(pydoc.render_doc(ad.Tensor))


def test_a_subclass_may_use_a_foreign_name():
    class Parameter(ad.Variable):
        def detach(self):
            return ad.stop_gradient(self)

    w = Parameter([1.0])
    w.grad = 2
    assert w.grad == 2 and w.detach() == 1 and {"grad", "detach"} <= set(dir(w))
    del w.grad
    assert not hasattr(w, "grad")


@pytest.mark.parametrize("module", [ad, ad.nn, ad.optim, ad.random, ad.special, ad.linalg, ad.fft])
def test_tab_completion_offers_only_public_names(module):
    assert {name for name in dir(module) if name[0] != "_"} == {name for name in module.__all__ if name[0] != "_"}


def test_every_function_that_a_hint_names_exists():
    for path in set(re.findall(r"\bad((?:\.\w+)+)", inspect.getsource(hints))) - {".Variables"}:
        eval(f"ad{path}")
