# ruff: noqa: E501
"""240 calls that scientific scripts commonly make, as lines for `tests.scripts.check`."""

NUMPY = [
    "np.sum(x**2)", "np.mean(G, axis=0)", "np.std(x, ddof=1)", "np.var(G, axis=1)", "np.prod(x)", "np.cumsum(x)", "np.max(G, axis=1)",
    "np.median(x)", "np.percentile(x, [25, 75])", "np.average(T, weights=x)", "np.nanmean(np.append(x, np.nan))", "np.cov(G)", "np.corrcoef(x, T)",
    "np.array([x[0], x[1] ** 2])", "np.array([[x[0], 1], [0, x[1]]])", "np.asarray([x, x**2])", "np.full(3, x[0])", "np.sum([x[0], x[1]])",
    "y = np.zeros(6)\nfor i in range(1, 6):\n y[i] = y[i - 1] * x[i] + 1\ny", "y = np.ones_like(T); y[1:] *= x[:-1]; y", "y = np.eye(3); y += S; y",
    "y = np.zeros(3); np.add.at(y, [0, 0, 2], x[:3]); y", "y = x.copy(); y[y < 0.5] = 0; y", "y = np.zeros((3, 3)); np.fill_diagonal(y, x[:3]); y",
    "np.linspace(x[0], x[1], 5)", "np.meshgrid(x, T)", "np.concatenate([x, T])", "np.column_stack([x, T])", "np.block([[S, A], [A.T, S]])",
    "np.where(x > 0.5, x**2, -x)", "np.clip(x, 0.2, 0.8)", "np.sort(x)", "np.roll(x, 2)", "np.pad(x, 2, mode='reflect')", "np.tile(x, 2)", "np.diag(x)",
    "np.trace(A)", "np.ravel(A)", "np.outer(x, T)", "np.kron(A, S)", "np.cross(x[:3], x[3:])", "np.einsum('ij,jk->ik', A, S)", "np.tensordot(G, M)",
    "np.diff(x)", "np.gradient(x**2, T)", "np.trapezoid(x, T)", "np.interp(Q, T, x)", "np.convolve(x, T, 'same')", "np.unwrap(9 * x)",
    "np.arctan2(x, T - 0.5)", "np.logaddexp(x, T)", "np.sinc(x)", "np.angle(x + 1j * T)", "np.bincount(K, weights=x)", "np.histogram(T, 3, weights=x)[0]",
    "np.vectorize(lambda t: t**2 if t > 0.5 else np.sin(t))(x)", "np.piecewise(x, [x < 0.5], [np.sin, np.cos])", "np.apply_along_axis(np.linalg.norm, 0, G)",
    "np.polyval(x, T)", "np.polyfit(T, x, 2)", "np.roots([1, x[0], -x[1]])", "np.poly(x)", "np.poly1d(x)(T)", "np.polynomial.polynomial.polyval(T, x)",
    "np.polynomial.chebyshev.chebval(T, x)", "np.polynomial.legendre.legval(x, T)", "np.polynomial.Polynomial(x)(T)",
    "np.linalg.solve(A, x[:3])", "np.linalg.inv(A)", "np.linalg.det(A)", "np.linalg.slogdet(S)[1]", "np.linalg.norm(G)", "np.linalg.cholesky(S)",
    "np.linalg.eigh(S)[0]", "np.linalg.eigvals(S)", "np.linalg.svd(A)[1]", "np.linalg.qr(A)[1]", "np.linalg.lstsq(G[:, :3], T)[0]", "np.linalg.pinv(G[:3])",
    "np.linalg.matrix_power(A, 3)", "np.fft.fft(x)", "np.fft.irfft(np.fft.rfft(x) ** 2)", "np.fft.fftshift(np.fft.fft2(G))",
]  # fmt: skip
STATS = [
    "stats.norm.logpdf(T, x[0], x[1])", "stats.norm.cdf(x)", "stats.norm.ppf(x)", "stats.norm(x[0], x[1]).logsf(T)", "stats.norm.entropy(0, x)",
    "stats.t.logpdf(T, 9 * x[0], x[1], x[2])", "stats.t.cdf(x, 9 * x[0])", "stats.t.ppf(Q, 9 * x[0])", "stats.gamma.logpdf(Q, x[0], scale=x[1])",
    "stats.gamma.cdf(Q, x[0])", "stats.gamma.ppf(Q, 9 * x[0])", "stats.beta.pdf(Q, x[0], x[1])", "stats.beta.cdf(Q, x[0], x[1])", "stats.expon.logpdf(Q, scale=x[0])",
    "stats.lognorm.pdf(Q, x[0], scale=x[1])", "stats.chi2.sf(x, 3)", "stats.weibull_min.logsf(Q, x[0], scale=x[1])", "stats.laplace.logpdf(T, x[0], x[1])",
    "stats.cauchy.logpdf(T, x[0], x[1])", "stats.uniform.logpdf(0.5, x[0], x[1])", "stats.truncnorm.logpdf(Q, -x[0], 2, scale=x[1])",
    "stats.genextreme.logpdf(Q, x[0] - 0.5, x[1])", "stats.vonmises.logpdf(T, x[0], x[1])", "stats.poisson.logpmf(K, x)", "stats.poisson.cdf(K, x)",
    "stats.binom.logpmf(K, 9, x)", "stats.nbinom.logpmf(K, 9 * x[0], x)", "stats.bernoulli.logpmf(K % 2, x)", "stats.multivariate_normal.logpdf(P, x[:3], S)",
    "stats.dirichlet.logpdf([0.2, 0.3, 0.5], x[:3])", "stats.gaussian_kde(x)(Q)", "stats.entropy(x)", "stats.skew(x)", "stats.kurtosis(x)", "stats.zscore(x)",
    "stats.gmean(x)", "stats.sem(x)", "stats.pearsonr(x, T)[0]", "stats.linregress(T, x).slope", "stats.ttest_ind(x, Q).pvalue", "stats.ncx2.cdf(x, 3, 2)",
    "stats.wasserstein_distance(x, Q)",
]  # fmt: skip
SPECIAL = [
    "special.erf(x)", "special.gammaln(x)", "special.digamma(x)", "special.expit(x)", "special.logsumexp(G, axis=1)", "special.softmax(x)", "special.jv(2, x)",
    "special.kv(x[0], x)", "special.gammainc(x[0], x)", "special.betainc(x[0], x[1], x)", "special.stdtr(9 * x[0], x)", "special.gammaincinv(2, x)",
    "special.binom(9 * x, 2)", "special.boxcox(x, x[0])", "special.exprel(x)", "special.expi(x)", "special.ellipk(x)", "special.ellipeinc(x[0], x)",
    "special.wofz(x + 0.5j)", "special.dawsn(x)", "special.airy(x)", "special.fresnel(x)", "special.lambertw(x)", "special.hyp1f1(x[0], 2, x)",
    "special.hyp2f1(x[0], 1, 2, -x)", "special.eval_legendre(3, x)", "special.spherical_jn(2, x)", "special.sph_harm_y(2, 1, x, T)",
]  # fmt: skip
INTEGRATE = [
    "integrate.solve_ivp(lambda t, y: -x[0] * y**2, (0, 1), x[1:3], rtol=1e-10, atol=1e-12).y[:, -1]",
    "integrate.solve_ivp(lambda t, y: [y[1], -x[0] * y[0]], (0, 1), [1, 0], 'Radau', t_eval=Q, rtol=1e-8, atol=1e-10).y",
    "def hit(t, y):\n return y[0]\nhit.terminal = True\nintegrate.solve_ivp(lambda t, y: [y[1], -9 * x[0]], (0, 9), [x[1], 0], events=hit, rtol=1e-10).t_events[0]",
    "integrate.odeint(lambda y, t, k: -k * y, x[:2], T, args=(x[2],), rtol=1e-11, atol=1e-12)", "integrate.quad(lambda t: np.exp(-x[0] * t * t), 0, x[1])[0]",
    "integrate.quad_vec(lambda t: np.sin(x * t), 0, 1)[0]", "integrate.fixed_quad(lambda t: np.sin(x[0] * t), 0, x[1])[0]", "integrate.simpson(x, x=T)",
    "integrate.trapezoid(x, T)", "integrate.cumulative_trapezoid(x, T, initial=0)", "integrate.dblquad(lambda u, v: np.exp(x[0] * u * v), 0, 1, 0, 1)[0]",
]  # fmt: skip
SPARSE = [
    "sparse.csr_array((x, (K % 3, K // 3))) @ T[:3]", "(sparse.coo_matrix((x, (K % 3, K // 3))) * 2).toarray()", "sparse.csr_array(M) @ x",
    "(sparse.diags(x) @ sparse.csc_array(M) + sparse.eye(6)).sum(axis=0)", "sparse.linalg.spsolve(sparse.diags([x[1:], x + 3, x[1:]], [-1, 0, 1], format='csc'), T)",
    "sparse.linalg.splu(sparse.diags([x + 3, x[1:]], [0, 1], format='csc')).solve(x)", "sparse.linalg.cg(sparse.diags([x[1:], x + 3, x[1:]], [-1, 0, 1]), T, rtol=1e-13)[0]",
    "sparse.linalg.eigsh(sparse.diags([x[1:], x + K, x[1:]], [-1, 0, 1]), 2)[0]", "sparse.linalg.expm_multiply(sparse.diags([x, x[1:]], [0, 1], format='csc'), T)",
]  # fmt: skip
LINALG = [
    "linalg.solve(A, x[:3])", "linalg.inv(A)", "linalg.det(A)", "linalg.cholesky(S)", "linalg.cho_solve(linalg.cho_factor(S), x[:3])",
    "linalg.lu_solve(linalg.lu_factor(A), x[:3])", "linalg.solve_triangular(S, x[:3])", "linalg.solve_banded((1, 1), np.stack([x, x + 3, T]), x)",
    "linalg.eigh(S, np.eye(3) + np.diag(x[:3]))[0]", "linalg.svd(A)[1]", "linalg.lstsq(G[:, :3], T)[0]", "linalg.expm(A)", "linalg.sqrtm(S)", "linalg.logm(S)",
    "linalg.solve_sylvester(S, S, A)", "linalg.solve_continuous_lyapunov(-S, A @ A.T)", "linalg.solve_discrete_are(A / 3, np.eye(3), S, np.eye(3))",
    "linalg.toeplitz(x)", "linalg.block_diag(A, S)",
]  # fmt: skip
OPTIMIZE = [
    "optimize.brentq(lambda t: t**3 + x[0] * t - x[1], 0, 2)", "optimize.newton(lambda t: np.cos(t) - x[0] * t, 1.0)",
    "optimize.fsolve(lambda y: y**3 + y - x, np.ones(6), xtol=1e-13)", "optimize.root(lambda y: S @ y + y**3 - 1, np.zeros(3), tol=1e-13).x",
    "optimize.least_squares(lambda p: p[0] * np.exp(p[1] * T) - x, [1, 0], xtol=1e-15, ftol=1e-15, gtol=1e-15).cost",
    "optimize.minimize(lambda y: np.sum(np.cosh(y) - x * y), np.zeros(6), tol=1e-10).fun",
    "optimize.minimize_scalar(lambda t: np.exp(t) - x[0] * t).fun", "optimize.nnls(G[:, :3], x)[0]",
    "optimize.curve_fit(lambda t, a, b: a + b * t, T, x, jac=lambda t, a, b: np.column_stack([t**0, t]))[0]",
]  # fmt: skip
INTERPOLATE = [
    "interpolate.interp1d(T, x)(Q)", "interpolate.interp1d(T, K, 'cubic')(x)", "interpolate.CubicSpline(T, x)(Q)", "interpolate.PchipInterpolator(T, x)(Q)",
    "interpolate.make_interp_spline(T, x)(x)", "interpolate.splev(x, interpolate.splrep(T, x))", "interpolate.UnivariateSpline(T, K)(x)",
    "interpolate.RegularGridInterpolator((T, T), G)(x.reshape(3, 2))", "interpolate.RectBivariateSpline(T, T, G)(Q, Q)",
    "interpolate.griddata(M[:, :2], x, M[:, :2].mean(0))", "interpolate.RBFInterpolator(M[:, :2], x)(P[:, :2])",
]  # fmt: skip
SIGNALS = [
    "signal.convolve(x, T)", "signal.correlate(G, A, 'valid')", "signal.convolve2d(G, A, 'same')", "signal.fftconvolve(x, x)", "signal.lfilter(x[:2], [1, x[2]], x)",
    "signal.sosfilt(signal.butter(4, 0.3, output='sos'), x)", "signal.filtfilt(*signal.butter(2, 0.3), G.ravel())", "signal.savgol_filter(x, 5, 2)", "signal.hilbert(x)",
    "signal.detrend(x)", "signal.resample(x, 9)", "signal.welch(G.ravel(), nperseg=12)[1]", "ndimage.gaussian_filter(G, 1)", "ndimage.uniform_filter(G)",
    "ndimage.laplace(G)", "ndimage.sobel(G)", "ndimage.shift(G, x[:2])", "ndimage.map_coordinates(G, 4 * x.reshape(2, 3))", "fft.dct(x)", "fft.dst(x, norm='ortho')",
]  # fmt: skip
SPATIAL = [
    "spatial.distance.cdist(G, M)", "spatial.distance.pdist(G, 'cosine')", "spatial.distance.squareform(spatial.distance.pdist(G))", "spatial.distance.euclidean(x, T)",
    "spatial.distance.mahalanobis(x[:3], x[3:], S)", "spatial.transform.Rotation.from_rotvec(x[:3]).apply(P)",
    "spatial.transform.Rotation.from_euler('xyz', x[:3]).as_matrix()", "spatial.transform.Rotation.from_quat(x[:4]).as_euler('zyx')",
]  # fmt: skip
CALLS = {
    "numpy": NUMPY, "stats": STATS, "special": SPECIAL, "integrate": INTEGRATE, "sparse": SPARSE, "linalg": LINALG,
    "optimize": OPTIMIZE, "interpolate": INTERPOLATE, "signal, ndimage, fft": SIGNALS, "spatial": SPATIAL,
}  # fmt: skip
REFUSED = [
    lines
    for calls in CALLS.values()
    for lines in calls
    if lines.startswith(
        ("stats.ncx2", "stats.wasserstein", "special.sph_harm", "interpolate.griddata", "interpolate.RBF")
    )
]
