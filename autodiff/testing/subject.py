"""What the checker examines: a function of flat Tensors, at one point."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from autodiff.testing.packing import Arrays, floats, inexact, pack, read, unpack, widened
from gradients.reverse.tape import Function, record_on_tape, vjp_function, with_others_fixed
from tape.ir.types import KINDS
from tape.recorder.tensor import Tensor, from_numpy


@dataclass(frozen=True)
class Subject:
    """`function` at `inputs`. The float inputs are differentiated, and the others held.

    Its gradient should be the slope of `reference`, if there is one, and otherwise its own.
    """

    function: Function
    inputs: Arrays
    reference: Function | None = None

    def at(self, inputs: Arrays) -> Subject:
        return replace(self, inputs=inputs)

    @property
    def measured(self) -> Subject:
        """The subject whose slopes are measured."""
        return self if self.reference is None else Subject(self.reference, self.inputs)

    def tensors(self) -> list[Tensor]:
        return [from_numpy(x) for x in self.inputs]

    def run(self) -> list[np.ndarray]:
        return read(self.function(*self.tensors()))

    def validate(self) -> None:
        """Raise unless the function and its reference take these inputs, and give results that can be compared."""
        outputs = self.run()
        if self.reference is not None:
            own, other = ([(y.shape, KINDS[y.dtype]) for y in floats(ys)] for ys in (outputs, self.measured.run()))
            if own != other:
                raise ValueError(
                    f"the function and its reference must return floats of the same shapes, real or complex alike, "
                    f"and they return {own} and {other}"
                )

    def of_floats(self) -> tuple[Function, list[Tensor]]:
        """The function of the float inputs alone, and those inputs."""
        tensors, flags = self.tensors(), [inexact(x) for x in self.inputs]
        return with_others_fixed(self.function, tensors, flags), floats(tensors)

    def in_double(self) -> Subject:
        """The same point in double precision, if the function takes that."""
        wide = self.at([widened(x) for x in self.inputs])
        if any(a.dtype != b.dtype for a, b in zip(self.inputs, wide.inputs, strict=True)):
            try:
                wide.validate()
            except Exception:
                return self
        return wide

    def gradients(self, cotangents: np.ndarray) -> np.ndarray:
        """What reverse mode gives for each packed cotangent, packed."""
        results, tape, sources = record_on_tape(*self.of_floats())
        targets = floats(results)
        gradients = [
            tape.gradient(targets, sources, list(map(from_numpy, unpack(cotangent, targets))), release=False)
            for cotangent in cotangents
        ]
        return np.array([pack(read(each)) for each in gradients])

    def derivative(self, cotangent: np.ndarray, outputs: Arrays) -> Subject:
        """The gradient as a function of the inputs and the cotangents. Checking that checks the next order."""
        gradient = vjp_function(self.function, list(map(inexact, self.inputs)), list(map(inexact, outputs)))
        return Subject(gradient, [*self.inputs, *unpack(cotangent, floats(outputs))])
