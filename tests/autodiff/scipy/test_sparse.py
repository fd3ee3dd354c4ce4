import pickle

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff.scipy import optimize, sparse
from autodiff.scipy.sparse import linalg
from tests.autodiff.scipy.solver_checks import check

P = np.array([1.2, 0.8, 0.5, 1.7, 0.9, 1.4])
B = np.arange(1.0, 7)
ROWS, COLUMNS = [0, 2, 2, 1, 2, 0], [1, 0, 2, 1, 0, 0]


def spring(m, p):
    """Symmetric and positive definite."""
    return m.diags([-p[1:] / 2, 2 + p, -p[1:] / 2], [-1, 0, 1], format="csc")


def skewed(m, p):
    return (spring(m, p) + m.diags_array(p[2:] ** 2, offsets=2)).tocsc()


def assembled(m, p, kind):
    k = getattr(m, kind)((4, 4))
    k[3, 0] = 7
    for i in range(3):
        k[np.ix_([i, i + 1], [i, i + 1])] += p[i] * np.array([[1, -1], [-1, 1]])
        k[i, i] += p[i + 3]
    k[0, :] = 0
    k[0, 0] = 1
    k[1:3, 3] = p[:2, None]
    return k.tocsr().toarray()


def rewritten(m, p):
    a, b = m.eye(6, format="csr"), m.eye(6, format="lil")
    a.data = p**2
    a *= p[0]
    b.setdiag(p[:3], 1)
    return a @ b @ B


def triplets(m, p, kind="csr_array"):
    return getattr(m, kind)((p, (ROWS, COLUMNS)), shape=(3, 4))


def eigenpairs(m, p):
    w, v = m.linalg.eigsh(spring(m, p), 2, m.diags(1 + p**2, format="csc"), sigma=0)
    return w, v**2


def matrix_free(m, p):
    operator = m.linalg.LinearOperator((6, 6), lambda v: (2 + p) * v + p * (p @ v), dtype=float)
    return m.linalg.cg(operator, B, rtol=1e-13)[0]


CALLS = {
    "stored values": lambda m, p: [triplets(m, p, f"{kind}_matrix").data for kind in ("coo", "csr", "csc")],
    "compressed": lambda m, p: m.csc_array((p, ROWS, [0, 2, 4, 6]), shape=(3, 3)).toarray(),
    "from dense": lambda m, p: m.csr_array(np.outer(p, p - 0.5)) @ B,
    "products": lambda m, p: [(a := triplets(m, p)) @ p[:4], p[:3] @ a, (a @ a.T).toarray(), a @ np.outer(p[:4], B)],
    "star": lambda m, p: [
        triplets(m, p, "csr_matrix") * p[:4],
        (triplets(m, p) * p[:4]).toarray(),
        ((a := triplets(m, p)) * a).toarray(),
    ],
    "sums": lambda m, p: [
        (p[0] * m.eye(6) - spring(m, p) / p[1] + m.identity(6)).toarray(),
        spring(m, p) + np.outer(p, B),
    ],
    "reductions": lambda m, p: [
        (a := triplets(m, p)).sum(),
        a.sum(0),
        a.mean(1),
        a.diagonal(),
        a.power(3).sum(1),
        m.linalg.norm(a),
    ],
    "constant matrix": lambda m, p: [m.diags([1.0, -2.0], [0, 1], (6, 6)).tocsr().T @ p, p @ m.eye(6, k=1)],
    "blocks": lambda m, p: [
        x.toarray()
        for a in [triplets(m, p)]
        for x in (m.bmat([[a, None], [a, m.eye(3)]]), m.vstack([a, a]), m.block_diag([a, a.T]), m.triu(a))
    ],
    "kron": lambda m, p: [
        m.kron(triplets(m, p), m.eye(2)).toarray(),
        m.kronsum(spring(m, p), skewed(m, p[:3])).toarray(),
    ],
    "diagonals": lambda m, p: [
        m.diags([p[0], 1], [0, -1], (3, 4)).toarray(),
        m.spdiags(p.reshape(2, 3), [0, 1], 3, 3).toarray(),
    ],
    "indexing": lambda m, p: [
        (a := skewed(m, p))[1:4][:, [0, 2]].toarray(),
        a[1, 3],
        a[[0, 1], [1, 1]],
        a[np.ix_([0, 2], [1, 2])].toarray(),
    ],
    "lil": lambda m, p: assembled(m, p, "lil_matrix"),
    "dok": lambda m, p: assembled(m, p, "dok_array"),
    "rewritten": rewritten,
    "spsolve": lambda m, p: [m.linalg.spsolve(skewed(m, p), B * p), m.linalg.spsolve(spring(m, P), np.outer(p, B[:2]))],
    "complex": lambda m, p: m.linalg.spsolve(skewed(m, p) + 1j * spring(m, p**2), B),
    "splu": lambda m, p: [lu.solve(lu.solve(p + 0j), "T") for lu in [m.linalg.splu(skewed(m, p) * (1 + 1j))]],
    "factorized": lambda m, p: m.linalg.factorized(skewed(m, P))(p**2),
    "triangular": lambda m, p: m.linalg.spsolve_triangular(m.tril(spring(m, p), format="csr"), p),
    "cg": lambda m, p: m.linalg.cg(spring(m, p), p, rtol=1e-13, M=m.diags(1 / p))[0],
    "gmres": lambda m, p: m.linalg.gmres(skewed(m, p), B, rtol=1e-13)[0],
    "matrix-free": matrix_free,
    "eigsh": eigenpairs,
    "eigenvalues": lambda m, p: m.linalg.eigsh(spring(m, p), 3, which="SA", return_eigenvectors=False),
    "expm_multiply": lambda m, p: m.linalg.expm_multiply(-skewed(m, p) * (1 + 1j), p),
    "expm on a grid": lambda m, p: m.linalg.expm_multiply(-spring(m, P), np.outer(p, B[:2]), 0, p[0], 3),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_has_scipys_value_and_its_slopes(name):
    check(CALLS[name], "sparse", P)


def test_a_matrix_of_constants_is_scipys_own():
    a = sparse.diags([ad.ones(3), ad.ones(2)], [0, 1]).tocsr()
    assert isinstance(a, scipy.sparse.csr_matrix) and type(a @ np.ones(3)) is np.ndarray
    assert (pickle.loads(pickle.dumps(a)) != a).nnz == 0 and sparse.csgraph.connected_components(a)[0] == 1


def test_a_gradient_reuses_the_factors(backend, monkeypatch):
    calls, splu = [], scipy.sparse.linalg.splu
    monkeypatch.setattr(scipy.sparse.linalg, "splu", lambda *args, **kwargs: calls.append(1) or splu(*args, **kwargs))
    p = P + len(backend)
    ad.hessian(lambda p: ad.sum(linalg.spsolve(skewed(sparse, p), B) ** 2))(p).numpy()
    assert len(calls) == 1


def test_the_sum_of_repeated_eigenvalues_has_its_gradient():
    def total(p, eigenvalues):
        line = sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (4, 4))
        return ad.sum(eigenvalues(sparse.kronsum(line, line) + sparse.diags(p)) ** 2)

    ours = ad.grad(total)(np.zeros(16), lambda a: linalg.eigsh(a, 3, sigma=0)[0])
    assert_allclose(ours.numpy(), ad.grad(total)(np.zeros(16), lambda a: ad.linalg.eigvalsh(a.toarray())[:3]).numpy())


def test_a_singular_matrix_warns_or_raises_as_in_scipy():
    with pytest.warns(scipy.sparse.linalg.MatrixRankWarning):
        assert np.isnan(ad.grad(lambda p: linalg.spsolve(sparse.diags(p), B)[0])(0 * P).numpy()).all()
    with pytest.raises(RuntimeError, match="singular"):
        ad.grad(lambda p: linalg.splu(sparse.diags(p)).shape[0] * p[0])(0 * P)


def test_an_iteration_that_stopped_early_has_no_derivative():
    with pytest.raises(ad.NotConverged, match="cg has no derivative"):
        ad.grad(lambda p: linalg.cg(spring(sparse, p), B, maxiter=1)[0][0])(P).numpy()


def test_a_matrix_that_a_solvers_function_has_used_keeps_its_gradient():
    def root(p):
        a = triplets(sparse, p)
        return optimize.brentq(lambda x: x - a[2, 0], 0, 9) + a[2, 0]

    assert_allclose(ad.grad(root)(P).numpy(), [0, 2, 0, 0, 2, 0])
