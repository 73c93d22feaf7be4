"""The comparison methods against independent implementations."""

import sys
import tracemalloc
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from brainiak.funcalign.srm import DetSRM
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, eigh, subspace_angles
from scipy.optimize import minimize
from sklearn.metrics.pairwise import rbf_kernel
lazy from kalelinear.estimator import CoIRLS, CoIRSVM
lazy from kalelinear.transformer import MIDA

from braintl.baselines.mddl import build_difference_operator, solve_tv_l1
from braintl.baselines.mida import encode_one_hot, solve_mida
from braintl.baselines.sider import solve_sider
from braintl.baselines.srm import fit_shared_response
from braintl.baselines.sstl import compute_projector_factors, fit_common_space
from braintl.baselines.timelines import compute_polar_factor
from braintl.decoder import TransferDecoder

# kalelinear imports two QP solvers that have no wheels for Python 3.15. `solve_dual` replaces them.
sys.modules |= {"cvxopt": Mock(), "osqp": Mock()}

parametrize_kernels = pytest.mark.parametrize("kernel", ["linear", "rbf"])
parametrize_shapes = pytest.mark.parametrize("regions", [10, 150], ids=["tall", "wide"])


def simulate_problem(regions, classes=3):
    """120 rows, of which the last 36 are an unlabelled target."""
    rng, row = np.random.default_rng(0), np.arange(120)
    y, subject = row % classes, row // 12
    X = rng.normal(size=(120, regions)) + 0.5 * rng.normal(size=(classes, regions))[y]
    X += 0.5 * rng.normal(size=(10, regions))[subject]
    return X, np.where(row < 84, y, -1), encode_one_hot((row >= 84).astype(int), subject)


def compute_basis(X, kernel):
    return X if kernel == "linear" else rbf_kernel(X)


@parametrize_kernels
@parametrize_shapes
def test_mida_matches_kalelinears_features(kernel, regions):
    X, y, D = simulate_problem(regions)
    # kalelinear's MIDA takes -1 as one more class, so the indicator of the target is passed on both sides.
    Y = encode_one_hot(y + 1)
    reference = MIDA(5, kernel=kernel, eigen_solver="dense").fit_transform(X, y, covariates=D.toarray())
    actual = compute_basis(X, kernel) @ solve_mida(X, Y, D, 5, kernel)
    actual = np.pad(
        actual - actual.mean(axis=0), [(0, 0), (0, 5 - actual.shape[1])]
    )  # it keeps features that are all 0
    assert_allclose(actual * np.sign((actual * reference).sum(axis=0)), reference, atol=1e-6)


@parametrize_kernels
@parametrize_shapes
def test_sider_matches_the_scores_of_coirls(kernel, regions):
    X, y, D = simulate_problem(regions)
    reference = CoIRLS(sigma_=2.0, lambda_=300.0, kernel=kernel).fit(X, y[:84], D.toarray()).decision_function(X)
    assert_allclose(compute_basis(X, kernel) @ solve_sider(X, y, D, 2, 300, kernel), reference, atol=1e-6)
    assert (
        np.abs(compute_basis(X, kernel) @ solve_sider(X, y, D, 2, 0, kernel) - reference).max() > 1e-3
    )  # the penalty matters


def solve_dual(P, y, C, solver):
    """Minimise ½ βᵀPβ − Σβ subject to yᵀβ = 0 and 0 ≤ β ≤ C / n, the quadratic program that kalelinear sets up."""
    P = (P + P.T) / 2
    return minimize(
        lambda beta: (beta @ P @ beta / 2 - beta.sum(), P @ beta - 1),
        np.zeros(len(y)),
        jac=True,
        method="SLSQP",
        bounds=[(0, C / len(y))] * len(y),
        constraints={"type": "eq", "fun": lambda beta: y @ beta, "jac": lambda beta: y},
        options={"ftol": 1e-16, "maxiter": 2000},
    ).x


@parametrize_kernels
def test_sider_matches_the_scores_of_coirsvm(kernel, monkeypatch):
    monkeypatch.setattr(CoIRSVM, "_quadprog", staticmethod(solve_dual))
    X, y, D = simulate_problem(10, classes=2)
    reference = CoIRSVM(C=8.4, lambda_=30.0, kernel=kernel).fit(X, y[:84], D.toarray())
    actual = compute_basis(X, kernel) @ solve_sider(X, y, D, 10, 300, kernel, "hinge")
    assert_allclose(actual[:, 1], reference.decision_function(X).ravel(), atol=1e-6)


def test_the_hinge_solver_for_many_samples_approximates_the_exact_solver(monkeypatch):
    X, y, D = simulate_problem(10, classes=2)
    X -= X[y >= 0].mean(axis=0)
    exact = X @ solve_sider(X, y, D, 10, 300, loss="hinge")
    monkeypatch.setattr("braintl.baselines.sider.EXACT_HINGE_SAMPLES", 0)
    assert np.corrcoef(X @ solve_sider(X, y, D, 10, 300, loss="hinge")[:, 0], exact[:, 0])[0, 1] > 0.99


@pytest.mark.parametrize("regions", [12, 80], ids=["tall", "wide"])
def test_srm_matches_brainiaks_solution(regions):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(40, 3)) @ rng.normal(size=(5, 3, regions)) + 0.5 * rng.normal(size=(5, 40, regions))
    reference = DetSRM(n_iter=200, features=3).fit(
        [1e3 * X.T for X in data]
    )  # the scale dominates its fixed perturbation
    S = fit_shared_response(data, np.ones((5, 40), dtype=bool), 3, tolerance=1e-10)
    assert_allclose(
        S @ compute_polar_factor(data.mT @ S).mT, [(W @ reference.s_).T / 1e3 for W in reference.w_], atol=1e-6
    )


def test_sstl_common_space_solves_the_generalised_eigenproblem():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(60, 3)) @ rng.normal(size=(4, 3, 8)) + rng.normal(size=(4, 60, 8))
    data -= data.mean(axis=1, keepdims=True)
    stacked, within = np.hstack(list(data)), block_diag(*(data.mT @ data + 1e-4 * np.eye(8)))
    reference = stacked @ eigh(stacked.T @ stacked, within)[1][:, -3:]
    assert subspace_angles(fit_common_space(compute_projector_factors(data), 3), reference).max() < 1e-6


def test_tv_l1_solves_its_problem_on_a_graph_with_loops():
    rng, pairs = np.random.default_rng(0), np.array([[0, 1], [1, 2], [0, 2], [2, 3], [3, 4], [1, 4], [4, 5]])
    a, gradient = rng.normal(size=6), build_difference_operator(pairs, 6)
    G = np.vstack([np.eye(6), gradient.toarray()])
    bounds = {"type": "ineq", "fun": lambda z: np.append(z[6:] - G @ z[:6], z[6:] + G @ z[:6])}
    reference = minimize(
        lambda z: ((z[:6] - a) ** 2).sum() / 2 + 0.15 * z[6:].sum(), np.ones(19), constraints=bounds, tol=1e-14
    )
    assert_allclose(
        solve_tv_l1(a[:, None], gradient, 0.15, np.zeros((7, 1)), 3000)[0][:, 0], reference.x[:6], atol=1e-6
    )


@pytest.mark.parametrize("decoder", [TransferDecoder("mida", classifier="lda"), TransferDecoder("sider")], ids=str)
def test_linear_kernels_take_50_000_samples_in_little_memory(decoder):
    rng, row = np.random.default_rng(0), np.arange(50_000)
    y, domains = row % 2, pd.DataFrame({"dataset": row // 10_000, "subject": row // 100, "session": 1})
    X = (
        rng.normal(size=(50_000, 30))
        + 0.5 * np.outer(y, rng.normal(size=30))
        + 30 * np.outer(row // 10_000, np.ones(30))
    )
    tracemalloc.start()
    accuracy = decoder.fit(X[:40_000], y[:40_000], domains[:40_000]).score(
        X[40_000:], y[40_000:], None, domains[40_000:]
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert accuracy > 0.8
    assert peak < 12 * X.nbytes  # a sample × sample matrix would be 1,667 times X
