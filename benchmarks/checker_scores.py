"""The checker's score on the rules in tests/cases, written for this library, as kernels, for JAX or for PyTorch.

python -m benchmarks.checker_scores function|op|jax|torch [part of a rule's name ...]
"""

import sys
import time

from autodiff.testing import GradientMismatch, Inconclusive, check_gradient
from tests.cases import rule_wrappers


def main(kind: str = "function", *parts: str) -> None:
    outcomes = []
    for rule in rule_wrappers.RULES:
        if parts and not any(part in rule.name for part in parts):
            continue
        f, start = getattr(rule_wrappers, f"as_{kind}")(rule), time.process_time()
        try:
            check_gradient(f, *rule.example())
            outcome = "passed"
        except (GradientMismatch, Inconclusive) as error:
            outcome = "rejected" if isinstance(error, GradientMismatch) else "inconclusive"
        outcomes.append((rule.correct, outcome, time.process_time() - start))
        note = "" if outcome == ("passed" if rule.correct else "rejected") else "<- wrong"
        print(f"{rule.name:34} {outcome:12} {outcomes[-1][2]:5.2f} s  {note}", flush=True)
    for correct, wanted in ((False, "rejected"), (True, "passed")):
        own = [outcome for flag, outcome, _ in outcomes if flag is correct]
        print(f"{own.count(wanted)} of {len(own)} {'correct' if correct else 'broken'} rules were {wanted}")
    times = sorted(seconds for _, _, seconds in outcomes)
    print(f"CPU time for a rule: median {times[len(times) // 2]:.2f} s, longest {times[-1]:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
