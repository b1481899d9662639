import pytest
import torch
from tiny import generate_images
from torch.nn import functional as F

from tta_bench.models.detector import Backbone
from tta_bench.models.grad_cam import compute_grad_cam
from tta_bench.ops.losses import compute_balanced_bce

IMAGES = generate_images(2, 64)
MASKS = (IMAGES[:, :1] < 0.4).float()


def build_fdrnet(**options):
    """Build it with BatchNorm on each batch's statistics, as in training, and nothing random but the shift."""
    return Backbone.from_name("fdrnet").build(64, options, pretrained=False).train().network


def compute_literal_features(network, images):
    """Compute the integrated, invariant and variant features, as the paper draws them."""
    decoder = network.decoder
    taps = [
        F.interpolate(reduce(tap), (32, 32), mode="bilinear")
        for reduce, tap in zip(decoder.reduce, network.encoder(images), strict=True)
    ]
    integrated = F.relu(decoder.norm(decoder.fuse(torch.cat(taps, 1))))
    if not hasattr(decoder, "invariant"):
        return integrated, integrated, integrated
    return integrated, *(
        F.normalize(F.relu(integrated + b.body(integrated))) for b in (decoder.invariant, decoder.variant)
    )


def compute_detection_loss(network, images, mu):
    _, invariant, variant = compute_literal_features(network, images)
    p = F.interpolate(
        network.decoder.classify(mu * variant + (1 - mu) * invariant), (64, 64), mode="bilinear"
    ).sigmoid()
    fraction = MASKS.mean()
    return -((1 - fraction) * MASKS * p.log() + fraction * (1 - MASKS) * (1 - p).log()).mean()


def predict_next_shift(max_shift):
    torch.manual_seed(5)
    shift = (2 * torch.rand(()).item() - 1) * max_shift
    torch.manual_seed(5)
    return shift


def test_parameter_count_and_all_are_in_use():
    network = build_fdrnet()
    network.compute_training_loss(IMAGES, MASKS, 0.5).backward()
    assert sum(p.numel() for p in network.parameters() if p.grad is not None) == 7_931_114
    assert all(p.grad is not None for p in network.parameters())
    assert len(network.encoder(IMAGES)) == 13


def test_balanced_bce_matches_worked_example():
    # One shadow pixel of four at p = 0.5 weighs 3/4; three background pixels at p = 0.25 weigh 1/4.
    logits = torch.tensor([0.5, 0.25, 0.25, 0.25]).logit()
    expected = (0.75 * 0.693147 + 3 * 0.25 * 0.287682) / 4
    assert compute_balanced_bce(logits, torch.tensor([1.0, 0, 0, 0])).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, (1, 0.1)),
        ({"shift_weight": 0}, (1, 0)),
        ({"invariance_weight": 0}, (0, 0.1)),
        ({"invariance_weight": 0, "shift_weight": 0}, (0, 0)),
        ({"well_posed": True}, (1, 0.1)),
    ],
)
def test_each_loss_against_its_formula(options, weights):
    network, shift = build_fdrnet(**options), predict_next_shift(0.3)
    loss = network.compute_training_loss(IMAGES, MASKS, progress=0.5)
    _, invariant, variant = compute_literal_features(network, IMAGES)
    _, shifted_invariant, shifted_variant = compute_literal_features(network, (IMAGES + shift).clamp(0, 1))
    evidence = shifted_variant - variant if options.get("well_posed") else shifted_variant
    expected = (
        compute_detection_loss(network, IMAGES, mu=0.75)
        + weights[0] * (shifted_invariant - invariant.detach()).abs().mean()
        + weights[1] * (network.decoder.shift_head(evidence.mean((2, 3))) - shift).abs().mean()
    )
    torch.testing.assert_close(loss, expected, atol=1e-5, rtol=0)
    weight = network.decoder.invariant.body[0].weight
    gradient, expected_gradient = (torch.autograd.grad(value, weight)[0] for value in (loss, expected))
    assert (gradient - expected_gradient).norm() < 0.02 * expected_gradient.norm()


def test_the_basic_model_with_brightness_augmentation():
    network, shift = build_fdrnet(branches=False, augment=0.2), predict_next_shift(0.2)
    loss = network.compute_training_loss(IMAGES, MASKS, 0.5)
    torch.testing.assert_close(loss, compute_detection_loss(network, (IMAGES + shift).clamp(0, 1), 0))
    assert network.list_candidates() == []


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("parabolic-decay", [1, 0.91, 0.19]),
        ("linear-decay", [1, 0.7, 0.1]),
        ("parabolic-increment", [0, 0.09, 0.81]),
        ("linear-increment", [0, 0.3, 0.9]),
        ("constant", [0.5, 0.5, 0.5]),
    ],
)
def test_mu_in_epochs_1_4_and_10_of_10(strategy, expected):
    network, mu_values = build_fdrnet(strategy=strategy, invariance_weight=0, shift_weight=0), []
    for finished in (0, 3, 9):
        network.compute_training_loss(IMAGES, MASKS, finished / 10)
        mu_values.append(network.get_tracked_values()["mu"])
    assert mu_values == pytest.approx(expected)


@pytest.mark.parametrize(("strategy", "parameter"), [("backward", "mu_logit"), ("forward", "mu_head.weight")])
def test_a_learned_mu_gets_a_gradient_and_is_not_searched(strategy, parameter):
    network = build_fdrnet(strategy=strategy)
    network.compute_training_loss(IMAGES, MASKS, 0).backward()
    assert network.decoder.get_parameter(parameter).grad.abs().sum() > 0
    assert network.list_candidates() == []


def test_grad_cam_of_the_mixed_features_is_the_classifiers_own_evidence():
    network = build_fdrnet()
    network.decoder.classify.bias.data.fill_(100)  # every pixel is shadow, so each gradient is the weight
    evidence = (network(IMAGES) - 100).relu()[:, 0]
    torch.testing.assert_close(compute_grad_cam(network, IMAGES).reweighted, evidence, atol=1e-4, rtol=0)
