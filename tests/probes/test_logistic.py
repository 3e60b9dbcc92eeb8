import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch.overrides import TorchFunctionMode

from halluscope.probes.solver import cross_fit, solve_logistic


def create_problem(row_count=200, d=12, informative_count=3):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, d))
    y = x[:, :informative_count].sum(1) + rng.normal(size=row_count) > 0.5
    return torch.tensor(x).float(), torch.tensor(y).float(), np.arange(row_count) % 5


@pytest.mark.parametrize("penalty", [0.003, 0.1, 3.0])
@pytest.mark.parametrize("d", [12, 500])  # 500 features use the Gram matrix
def test_the_solver_agrees_with_scikit_learn(penalty, d):
    x, y, _ = create_problem(d=d)
    weight, bias = solve_logistic(
        x, y, torch.full((1, 200), 1 / 200), torch.tensor([penalty]), tolerance=1e-5
    )
    reference = LogisticRegression(alpha=200 * penalty, tol=1e-10).fit(x.double(), y)
    np.testing.assert_allclose(weight, reference.coef_, atol=2e-3)
    np.testing.assert_allclose(bias, reference.intercept_, atol=2e-3)
    wrong_penalty = LogisticRegression(alpha=600 * penalty).fit(x, y)
    assert not np.allclose(weight, wrong_penalty.coef_, atol=2e-3)


@pytest.mark.parametrize("keep", [None, 4])
def test_out_of_fold_scores_do_not_depend_on_the_folds_labels(keep):
    x, y, folds = create_problem()
    flipped = torch.where(torch.from_numpy(folds == 0), 1 - y, y)
    original, changed = (
        cross_fit(x.clone(), labels, folds, [0.25], keep).held_out for labels in (y, flipped)
    )
    assert torch.allclose(original[folds == 0], changed[folds == 0], atol=0.05)
    assert not torch.allclose(original[folds == 1], changed[folds == 1], atol=0.05)


def test_weights_apply_to_unstandardized_features_and_are_zero_for_constants():
    x, y, folds = create_problem()
    x = torch.cat([x * 30 + 5, torch.full((200, 1), 0.7)], dim=1)
    fits = cross_fit(x.clone(), y, folds)
    logits = (x @ fits.weight.T + fits.bias)[np.arange(200), folds]
    assert torch.allclose(logits, fits.held_out, atol=1e-4)
    assert not fits.weight[:, -1].any()


def test_elimination_keeps_the_informative_features_and_finds_nothing_in_noise():
    x, y, folds = create_problem(d=300)
    assert cross_fit(x.clone(), y, folds, keep=3).weight[-1].nonzero()[:, 0].tolist() == [0, 1, 2]
    assert roc_auc_score(y, cross_fit(x[:, 3:].clone(), y, folds, keep=10).held_out) < 0.6


@pytest.mark.parametrize(("d", "keep"), [(12, None), (500, None), (12, 4)])
def test_every_tensor_is_created_on_the_input_device(d, keep):
    x, y, folds = create_problem(d=d)
    expected = cross_fit(x.clone(), y, folds, keep=keep)
    with torch.device("meta"):  # a tensor on the default device cannot be combined with the inputs
        actual = cross_fit(x.clone(), y, folds, keep=keep, device="cpu")
    assert torch.equal(actual.weight, expected.weight) and torch.equal(actual.held_out, expected.held_out)


def test_the_convergence_check_is_the_only_host_synchronization():
    transfers = []

    class TransferRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("__bool__", "__float__", "__int__", "item", "tolist", "cpu", "numpy"):
                transfers.append(function.__name__)
            return function(*args, **(kwargs or {}))

    x, y, _ = create_problem()
    with TransferRecorder():
        solve_logistic(x, y, torch.full((1, 200), 1 / 200), torch.tensor([0.1]), tolerance=0, max_steps=3)
    assert transfers == ["__bool__"] * 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
@pytest.mark.parametrize("d", [12, 500])
def test_cuda_fits_equal_cpu_fits(d):
    x, y, folds = create_problem(d=d)
    expected, actual = (cross_fit(x.clone(), y, folds, device=device) for device in ("cpu", "cuda"))
    torch.testing.assert_close(actual.held_out, expected.held_out, atol=0.02, rtol=0)
