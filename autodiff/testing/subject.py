"""What the checker examines: a function of flat Tensors, at one point."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from autodiff.testing.packing import Arrays, floats, inexact, pack, read, unpack, widened
from gradients.reverse.tape import Function, record_on_tape, vjp_function, with_others_fixed
from tape.recorder.tensor import Tensor, from_numpy


@dataclass(frozen=True)
class Subject:
    """`function` at `inputs`. The float inputs are differentiated, and the others held."""

    function: Function
    inputs: Arrays

    def at(self, inputs: Arrays) -> Subject:
        return Subject(self.function, inputs)

    def tensors(self) -> list[Tensor]:
        return [from_numpy(x) for x in self.inputs]

    def run(self) -> list[np.ndarray]:
        return read(self.function(*self.tensors()))

    def of_floats(self) -> tuple[Function, list[Tensor]]:
        """The function of the float inputs alone, and those inputs."""
        tensors, flags = self.tensors(), [inexact(x) for x in self.inputs]
        return with_others_fixed(self.function, tensors, flags), floats(tensors)

    def in_double(self) -> Subject:
        """The same point in double precision, if the function takes that."""
        wide = self.at([widened(x) for x in self.inputs])
        if any(a.dtype != b.dtype for a, b in zip(self.inputs, wide.inputs, strict=True)):
            try:
                wide.run()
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
