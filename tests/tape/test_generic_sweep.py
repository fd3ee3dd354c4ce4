"""The sweep knows nothing of arrays: here it differentiates Fractions, exactly."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from tape.sweep import MASKED, sweep


class Op(NamedTuple):
    forward: Callable  # inputs to a tuple of outputs
    rule: Callable  # the inputs, then a cotangent for each output, to a cotangent for each input
    needs_mask: bool = False


ADD = Op(lambda a, b: (a + b,), lambda a, b, grad: (grad, grad))
MUL = Op(lambda a, b: (a * b,), lambda a, b, grad: (grad * b, grad * a))
DIV = Op(lambda a, b: (a / b,), lambda a, b, grad: (grad / b, -grad * a / b**2))
POWERS = Op(lambda a: (a**2, a**3), lambda a, first, second: (2 * a * first + 3 * a**2 * second,))


class Rationals:
    """A tape and its algebra. A value's name is its place in `values`."""

    def __init__(self, *inputs):
        self.values, self.equations, self.visited = list(map(Fraction, inputs)), [], []

    def apply(self, op, *inputs):
        results = op.forward(*[self.values[name] for name in inputs])
        outputs = range(len(self.values), len(self.values) + len(results))
        self.values += results
        self.equations.append((op, inputs, outputs))
        return outputs[0] if len(outputs) == 1 else outputs

    def vjp(self, equation, wanted, cotangents):
        op, inputs, _ = equation
        self.visited.append((op, wanted))
        grads = op.rule(*[self.values[name] for name in inputs], *[c[0] if c else 0 for c in cotangents])
        return [(index, (grad, None)) for index, grad in enumerate(grads) if wanted[index]]

    def add(self, a, b):
        return a + b

    def gradient(self, target, *sources):
        return sweep(self.equations, [(target, Fraction(1))], sources, self)


def test_a_rational_function_has_its_exact_gradient():
    tape, x, y = Rationals("2/3", "5/7"), 0, 1
    target = tape.apply(DIV, tape.apply(MUL, x, y), tape.apply(ADD, x, y))
    gradient = tape.gradient(target, x, y)
    assert gradient == [Fraction(15, 29) ** 2, Fraction(14, 29) ** 2]
    assert all(type(part) is Fraction for part in gradient)


def test_a_ladder_of_diamonds_visits_each_step_once():
    tape, top = Rationals("1/3"), 0
    for _ in range(5000):
        top = tape.apply(ADD, top, top)
    assert tape.gradient(top, 0) == [2**5000]
    assert len(tape.visited) == 5000


def test_an_op_may_have_several_results_of_which_some_go_unused():
    tape = Rationals("1/2")
    square, cube = tape.apply(POWERS, 0)
    assert tape.gradient(cube, 0) == [Fraction(3, 4)]
    assert tape.gradient(tape.apply(MUL, square, cube), 0) == [Fraction(5, 16)]


def test_only_equations_between_a_source_and_a_target_are_visited():
    tape, x, constant, unused = Rationals(2, 3, 4), 0, 1, 2
    tape.apply(DIV, x, x)
    target = tape.apply(MUL, x, tape.apply(ADD, constant, constant))
    assert tape.gradient(target, x, unused) == [6, None]
    assert [(op, tuple(map(bool, wanted))) for op, wanted in tape.visited] == [(MUL, (True, False))]


def test_a_source_may_be_an_intermediate_and_seeds_add_up():
    tape = Rationals(3)
    square = tape.apply(MUL, 0, 0)
    cube = tape.apply(MUL, square, 0)
    assert tape.gradient(cube, 0, square, cube) == [27, 3, 1]
    assert sweep(tape.equations, [(cube, 1), (square, 10), (cube, 1)], [0], tape) == [2 * 27 + 10 * 6]


def test_a_mask_is_asked_for_only_where_an_earlier_op_would_apply_it():
    for expected in (True, False):
        tape = Rationals(3)
        square = tape.apply(MUL._replace(needs_mask=expected), 0, 0)
        tape.gradient(tape.apply(ADD, square, 0), 0)
        assert (tape.visited[0][1][0] == MASKED) is expected
