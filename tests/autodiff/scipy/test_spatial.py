# ruff: noqa: E501
import numpy as np
import pytest
import scipy.spatial.transform

import autodiff as ad
from autodiff.scipy.spatial import distance
from autodiff.scipy.spatial.transform import Rotation
from tests.scripts import X, check

METRICS = "('euclidean', 'sqeuclidean', 'cityblock', 'chebyshev', 'cosine', 'correlation', 'canberra', 'braycurtis', 'seuclidean', 'mahalanobis')"
DISTANCES = [
    f"[d.cdist(G[:, :3], P, metric) for metric in {METRICS}]",
    f"[d.pdist(G[:, :3], metric) for metric in {METRICS}]",
    "d.cdist(G, M, 'minkowski', p=3, w=x), d.pdist(G**2, 'jensenshannon'), d.cdist(P, P, lambda u, v: x[0] * u @ v), spatial.distance_matrix(G, M, 1)",
    "np.exp(-d.cdist(P / x[:3], P / x[:3])), d.squareform(d.pdist(G)), d.squareform(S, checks=False), d.pdist(P, w=x[:3])",
    "d.euclidean(x, T), d.cosine(x, T, w=x), d.minkowski(x, T, 3), d.mahalanobis(x[:3], x[3:], S), d.jensenshannon(x, T + 1, 2), d.seuclidean(u=x, v=T, V=x)",
]
ROTATIONS = [
    "r = R.from_rotvec(3 * x.reshape(2, 3)); r.as_quat(), r.as_quat(True, scalar_first=True), r.as_matrix(), r.as_rotvec(True), r.as_mrp(), r.magnitude()",
    "r = R.from_rotvec(x[:3] - [0.31, 0.74, 0.52]); r.as_matrix(), r.as_rotvec(), r.apply(P)",
    "r = R.from_quat(G[:, :4]); [r.as_euler(seq) for seq in ('xyz', 'ZYX', 'zxz', 'XYX', 'yxz')], r[1].apply(x[:3], inverse=True), r.mean(x).as_matrix()",
    "R.from_euler('zyx', x.reshape(2, 3)).as_quat(), R.from_euler('XZ', 90 * x[:2], degrees=True).as_quat(), R.from_euler('z', x[0]).apply([1, 0, 0])",
    "r = R.from_mrp(x[:3]); (r * R.from_euler('x', 1.0) * r.inv()).as_quat(), (r ** x[3]).as_quat(), R.concatenate([r, r**-1, R.identity()]).as_quat()",
    "R.from_matrix(R.from_rotvec(4 * x.reshape(2, 3)).as_matrix()).as_quat(), R.from_matrix(S + A / 9).as_rotvec(), R.from_euler('x', 1.0).apply(x[:3])",
    "r, distance = R.align_vectors(G[:4, :3], P, x[:4]); r.as_matrix(), distance",
    "spatial.transform.Slerp([0, x[0], 1], R.from_rotvec(A))(Q * x[4]).as_rotvec()",
]
CASES = [f"d = spatial.distance\n{lines}" for lines in DISTANCES] + [
    f"R = spatial.transform.Rotation\n{lines}" for lines in ROTATIONS
]


@pytest.mark.parametrize("lines", CASES)
def test_lines_give_scipys_values_and_slopes(lines):
    check(lines)


def test_distances_in_blocks_have_the_same_gradient(monkeypatch):
    gradient = ad.grad(lambda x: ad.sum(distance.cdist(x, x**2)) + ad.sum(distance.pdist(x) ** 3))
    whole = gradient(X.reshape(3, 2))
    monkeypatch.setattr(distance, "BLOCK", 4)
    np.testing.assert_allclose(gradient(X.reshape(3, 2)), whole)


def test_a_squared_distance_has_its_curvature_where_points_meet():
    points = X.reshape(3, 2)
    hessian = ad.hessian(lambda centre: ad.sum(distance.cdist(centre[None], points) ** 2))(points[0])
    np.testing.assert_allclose(hessian, 6 * np.eye(2), atol=1e-12)


@pytest.mark.filterwarnings("ignore:Gimbal")
@pytest.mark.parametrize(
    ("seq", "middle"), [("xyz", np.pi / 2), ("XYZ", -np.pi / 2), ("zxz", 0), ("ZXZ", np.pi), ("ZXZ", 0)]
)
def test_gimbal_lock_has_scipys_angles_and_no_derivative(seq, middle):
    angles = np.array([0.3, middle, 0.5])
    value, pullback = ad.vjp(lambda a: Rotation.from_euler(seq, a).as_euler(seq), angles)
    np.testing.assert_allclose(value, scipy.spatial.transform.Rotation.from_euler(seq, angles).as_euler(seq), atol=1e-7)
    assert np.isnan(pullback(np.ones(3))[0].numpy()).any()


def test_a_rotation_with_no_tensor_behaves_as_scipys():
    ours, theirs = Rotation.random(3, rng=0), scipy.spatial.transform.Rotation.random(3, rng=0)
    assert ours.as_matrix().tolist() == theirs.as_matrix().tolist() and len(ours) == 3
    assert ours.approx_equal(ours * Rotation.identity()).all()


def test_equal_points_that_move_apart_have_their_curvature():
    from autodiff.scipy.spatial.distance import cdist

    points = np.array([[0.0, 1.0], [2.0, 0.5]])
    hessian = ad.hessian(lambda z: ad.sum(cdist(z, points) ** 2))(points).numpy().reshape(4, 4)
    np.testing.assert_allclose(hessian, 4 * np.eye(4), atol=1e-12)
    curvature = ad.hessian(lambda scale: ad.sum(cdist(points / scale, points / scale)))
    for f in (curvature, ad.jit(curvature)):
        np.testing.assert_allclose(f(2.0), 2 * np.hypot(2, 0.5) * 2 / 2**3)
