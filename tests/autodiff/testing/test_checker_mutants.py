"""A seeded sample of `benchmarks.mutation`."""

import numpy as np

from benchmarks import mutation


def test_sample_of_mutated_rules_is_caught(registry):
    every = mutation.mutants(["Atan2", "ClipByValue", "Cumsum", "Gelu", "MatMul", "Max", "Mean", "Softmax"])
    sample = []
    for kind in mutation.MUTATIONS:
        own = [mutant for mutant in every if mutant.kind == kind]
        sample += [own[index] for index in np.random.default_rng(0).permutation(len(own))[:4]]
    wrong = list(filter(mutation.is_wrong, sample))
    assert 12 <= len(wrong) < len(sample)
    for mutant in wrong:
        with mutation.applied(mutant):
            assert mutation.ours(mutant), mutant
