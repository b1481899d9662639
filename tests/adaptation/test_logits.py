"""The functions of logits, against torch.distributions, and on shapes that hide the class axis."""

import pytest
import torch
from literal import expand_logits
from torch.distributions import Categorical, kl_divergence
from torch.nn import functional as F
from torch.testing import assert_close

import tta_bench
from tta_bench.adaptation.logits import use_logit_count

parametrize_logit_count = pytest.mark.parametrize("logit_count", [1, 2, 3, 19])


def generate_logits(*shape, seed=0):
    return 4 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def create_distribution(logits):
    return Categorical(logits=expand_logits(logits).movedim(1, -1))


@parametrize_logit_count
def test_functions_equal_those_of_a_categorical_distribution(logit_count):
    logits, reference = (generate_logits(2, logit_count, 5, 7, seed=seed) for seed in range(2))
    expected, target = create_distribution(logits), tta_bench.compute_probabilities(reference)
    assert tta_bench.count_classes(logits) == max(2, logit_count)
    assert_close(tta_bench.compute_probabilities(logits), expected.probs.movedim(-1, 1))
    assert_close(tta_bench.entropy(logits), expected.entropy()[:, None])
    assert torch.equal(tta_bench.predict_classes(logits), expected.mode[:, None])
    divergence = kl_divergence(create_distribution(reference), expected)
    assert_close(tta_bench.compute_divergence(logits, reference), divergence[:, None])
    assert_close(tta_bench.compute_foreground_logit(logits).sigmoid(), 1 - expected.probs[:, None, ..., 0])
    soft = F.cross_entropy(expand_logits(logits), target, reduction="none")
    assert_close(tta_bench.compute_cross_entropy(logits, target), soft[:, None])
    classes = tta_bench.predict_classes(reference)
    assert_close(tta_bench.compute_cross_entropy(logits, classes), -expected.log_prob(classes[:, 0])[:, None])


@parametrize_logit_count
def test_mean_prediction_is_the_weighted_mean_probability(logit_count):
    logits, weights = generate_logits(2, 3, logit_count, 5, 7), torch.tensor([3.0, 1]).view(2, 1, 1, 1, 1)
    first, second = (create_distribution(view).probs for view in logits)
    assert_close(create_distribution(tta_bench.mean_prediction(logits, weights)).probs, 0.75 * first + 0.25 * second)


@parametrize_logit_count
def test_clamp_logits_bounds_each_margin(logit_count):
    logits = generate_logits(2, logit_count, 5, 7)
    before, after = expand_logits(logits), expand_logits(tta_bench.clamp_logits(logits, 3))
    assert_close(after.amax(1, keepdim=True) - after, (before.amax(1, keepdim=True) - before).clamp(max=3))


def test_extreme_class_logits_give_finite_values_and_gradients():
    logits = (1e4 * generate_logits(2, 3, 4, 4)).requires_grad_()
    marginal = tta_bench.entropy(tta_bench.mean_prediction(logits[:, None]))
    total = (tta_bench.entropy(logits) + tta_bench.compute_divergence(logits, -logits) + marginal).sum()
    assert total.isfinite() and torch.autograd.grad(total, logits)[0].isfinite().all()


@pytest.mark.parametrize("shape", [(), (6,), (4, 6), (3, 4, 6), (5, 3, 4, 6)])
def test_in_a_binary_task_every_value_is_a_logit(shape):
    logits = generate_logits(*shape)
    with use_logit_count(1):
        assert_close(tta_bench.entropy(logits), torch.distributions.Bernoulli(logits=logits).entropy())


@pytest.mark.parametrize(
    ("logit_count", "shape"), [(3, (72,)), (3, (24, 3)), (3, (2, 4, 6)), (3, (2, 4, 6, 3)), (None, (3, 4, 6))]
)
def test_logits_without_a_known_class_axis_are_refused(logit_count, shape):
    with use_logit_count(logit_count), pytest.raises(ValueError, match="class axis"):
        tta_bench.entropy(generate_logits(*shape))


def test_a_target_without_every_class_is_refused():
    logits = generate_logits(1, 3, 4, 4)
    with pytest.raises(ValueError, match="expected 3"):
        tta_bench.compute_cross_entropy(logits, logits[:, :1].sigmoid())
