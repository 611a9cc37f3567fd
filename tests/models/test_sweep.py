"""pypace.torch.sweep, on models that would spoil a naive comparison."""

import pytest

import pypace
from torch_cases import assert_equal, torch
from torch_models import Calls, data

nn, F = torch.nn, torch.nn.functional


def sweep(model, pieces=4, degree=1):
    (record,) = pypace.torch.sweep(model, [data((50, 6))], pieces, degree, progress=False)
    return record


def test_every_run_draws_the_same_random_numbers():
    before = torch.get_rng_state()
    assert sweep(Calls(lambda x: F.gelu(x + torch.randn_like(x))), 32, 3)["kl"] < 1e-10
    assert_equal(torch.get_rng_state(), before)


def test_a_single_logit_is_the_odds_of_yes_against_no():
    x = data((50, 6))[:, :1]
    exact, coarse = (
        torch.distributions.Bernoulli(logits=f(x).double())
        for f in (torch.tanh, pypace.fit("tanh", pieces=4, degree=1))
    )
    kl = torch.distributions.kl_divergence(exact, coarse).mean().item()
    assert sweep(Calls(lambda x: x[:, :1].tanh()))["kl"] == pytest.approx(kl)


def test_training_mode_is_restored_through_the_modules_own_method():
    class Merging(nn.GELU):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    model = nn.Sequential(Merging(), Merging()).train()
    model[1].eval()
    sweep(model)
    assert [(m.training, m.is_merged) for m in model] == [(True, False), (False, True)]


def test_a_sweep_that_approximates_nothing_says_so():
    with pytest.warns(UserWarning, match=r"(?s)measure nothing.*hardtanh x 1"):
        assert sweep(nn.ReLU6())["kl"] == 0
