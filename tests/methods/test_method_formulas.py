"""Each method's first step against a literal form of its formula, in float64, for two and for four classes."""

import math

import literal
import pytest
import torch
from literal import (
    add_to_parameters,
    apply_first_adam_step,
    build_model,
    compute_entropy,
    compute_logits,
    expand_logits,
    flatten_tensors,
    list_norm_parameters,
)
from tiny import CLASS_TASK, build_tiny_detector, create_session, generate_images
from torch.autograd import grad
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from tta_bench import Views, distort
from tta_bench.core.tasks import SHADOW_TASK

SEED = 11


@pytest.fixture(params=[SHADOW_TASK, CLASS_TASK], ids=["binary", "multi-class"])
def task(request):
    return request.param


@pytest.fixture(params=[(1, 32), (3, (32, 40))], ids=["one square image", "three wide images"])
def images(request):
    return generate_images(*request.param)


def run_steps(method, task, images, steps=1, **options):
    """Return the adapter after its steps. Seeding with SEED repeats its draws for the literal form."""
    adapter = create_session(method, task=task, **options).adapter
    torch.manual_seed(SEED)
    for _ in range(steps):
        adapter.adapt(images.clone())
    return adapter


def assert_predicts(adapter, images, expected):
    with torch.no_grad():
        actual = expand_logits(adapter.predict(images).double())
    assert_close(actual.log_softmax(1), expected.log_softmax(1), atol=2e-3, rtol=1e-3)


def assert_same_step(adapter, network):
    """Compares the change of every weight, trained or not."""
    source = flatten_tensors(build_tiny_detector(task=adapter.model.task).parameters())
    change, expected = (
        flatten_tensors(adapter.model.parameters()) - source,
        flatten_tensors(network.parameters()) - source,
    )
    assert expected.abs().max() > 1e-5
    assert_close(change, expected, rtol=0.01, atol=0.005 * expected.abs().max())


def assert_adam_momentum(adapter, gradients):
    momentum = flatten_tensors(
        adapter.optimizer.state[p]["exp_avg"] for p in adapter.optimizer.param_groups[0]["params"]
    )
    assert_close(
        momentum / 0.1, flatten_tensors(gradients), rtol=0.01, atol=1e-3 * flatten_tensors(gradients).abs().max()
    )


def assert_adam_step(adapter, network, parameters, gradients, lr):
    """The gradient too, since the first step of Adam shows only its sign."""
    assert_adam_momentum(adapter, gradients)
    apply_first_adam_step(parameters, gradients, lr)
    assert_same_step(adapter, network)


def test_source(task, images):
    assert_predicts(run_steps("source", task, images), images, compute_logits(build_model(0, task=task), images))


def test_views(task, images):
    assert_predicts(
        run_steps("views", task, images), images, literal.compute_view_logits(build_model(0, task=task), images).mean(0)
    )


def test_bn(task, images):
    assert_predicts(
        run_steps("bn", task, images),
        images,
        compute_logits(build_model(len(images) / (16 + len(images)), correction=1, task=task), images),
    )


def test_tent_with_sgd(task, images):
    adapter, network = run_steps("tent", task, images, steps=2, lr=0.1, optimizer="sgd"), build_model(1, task=task)
    weights, velocity = list_norm_parameters(network), None
    for _ in range(2):
        gradients = grad(compute_entropy(compute_logits(network, images).softmax(1)).mean(), weights)
        velocity = [0.9 * old + new for old, new in zip(velocity, gradients, strict=True)] if velocity else gradients
        add_to_parameters(weights, velocity, -0.1)
    assert_same_step(adapter, network)


def test_tent(task, images):
    adapter, network = run_steps("tent", task, images), build_model(1, task=task)
    gradients = grad(compute_entropy(compute_logits(network, images).softmax(1)).mean(), list_norm_parameters(network))
    assert_adam_step(adapter, network, list_norm_parameters(network), gradients, 1e-3)
    assert_predicts(adapter, images, compute_logits(network, images))


def compute_eta_loss(network, images):
    logits = compute_logits(network, images)
    entropies, bound = compute_entropy(logits.softmax(1)), 0.4 * math.log(logits.shape[1])
    selected = entropies[entropies < bound]
    assert 0.05 < selected.numel() / entropies.numel() < 0.9
    return (selected / (selected.detach() - bound).exp()).mean()


def test_eta(task, images):
    adapter, network = run_steps("eta", task, images), build_model(1, task=task)
    assert_adam_step(
        adapter,
        network,
        list_norm_parameters(network),
        grad(compute_eta_loss(network, images), list_norm_parameters(network)),
        1e-3,
    )


def test_eata(task, images):
    """The penalty has no gradient at the source weights, so it takes a second step to show."""
    adapter, network = run_steps("eata", task, images, steps=2, source_images=3, lr=0.01), build_model(1, task=task)
    weights, source = list_norm_parameters(network), flatten_tensors(list_norm_parameters(network))
    logits = [compute_logits(network, generate_images(seed=50 + index)) for index in range(3)]
    fisher = sum(flatten_tensors(grad(cross_entropy(z, z.argmax(1)), weights)) ** 2 for z in logits) / 3
    assert_close(adapter.prepared.double(), fisher, rtol=0.01, atol=1e-8)
    first = grad(compute_eta_loss(network, images), weights)
    apply_first_adam_step(weights, first, 0.01)
    penalty_gradient = 2 * 2000 * fisher * (flatten_tensors(weights) - source)
    second = flatten_tensors(grad(compute_eta_loss(network, images), weights))
    assert penalty_gradient.norm() > 0.1 * second.norm()
    assert_adam_momentum(adapter, [0.9 * flatten_tensors(first) + second + penalty_gradient])


@pytest.mark.parametrize("method", ["tica", "tica-released"])
def test_tica(method, task, images):
    adapter, network = run_steps(method, task, images, lr=1e-3), build_tiny_detector(task=task).double().network
    for layer in network.modules():
        layer.training = isinstance(layer, torch.nn.BatchNorm2d)
    batch = torch.stack([images[index % len(images)] for index in range(4)])
    torch.manual_seed(SEED)
    sides = Views.draw(4), Views.draw(4)
    if method == "tica":
        (a, seen_a), (b, seen_b) = (literal.compute_aligned_logits(network, batch, views) for views in sides)
        p, q, seen = a.softmax(1), b.softmax(1), (seen_a & seen_b)[:, 0]
    else:
        a, b = (compute_logits(network, literal.sample_affine(batch, views.scale, views.offset)[0]) for views in sides)
        is_foreground = torch.arange(task.class_count).view(-1, 1, 1) > 0
        p, q, seen = (a.softmax(1) * is_foreground).softmax(1), (b.softmax(1) * is_foreground).softmax(1), True
    divergence = (q * (q / p).log()).sum(1)
    sums = [divergence[(a.argmax(1) == index) & (b.argmax(1) == index) & seen].sum() for index in range(a.shape[1])]
    loss = (sums[0] + 0.5 * sum(sums[1:])) / 2
    weights = list(network.encoder.parameters())
    assert_adam_step(adapter, network, weights, grad(loss, weights), 1e-3)
    assert_close(flatten_tensors(adapter.model.buffers()), flatten_tensors(network.buffers()), atol=1e-5, rtol=1e-4)
    assert_predicts(adapter, images, compute_logits(network.eval(), images))


def test_sar(task, images):
    adapter, network = run_steps("sar", task, images, lr=0.1), build_model(1, task=task)
    weights = list_norm_parameters(network.encoder[0]) + list_norm_parameters(network.decoder)
    bound = 0.4 * math.log(task.class_count)
    before = compute_entropy(compute_logits(network, images).softmax(1))
    gradients = grad(before[before < bound].mean(), weights)
    add_to_parameters(weights, gradients, 0.05 / flatten_tensors(gradients).norm())
    after = compute_entropy(compute_logits(network, images).softmax(1))
    loss = after[(before < bound) & (after < bound)].mean()
    ascent_gradients = grad(loss, weights)
    add_to_parameters(weights, gradients, -0.05 / flatten_tensors(gradients).norm())
    add_to_parameters(weights, ascent_gradients, -0.1)
    assert_same_step(adapter, network)
    assert adapter.average_loss == pytest.approx(loss.item(), rel=1e-3)


@pytest.mark.parametrize("hard", [False, True])
def test_cotta(task, images, hard):
    adapter, student = (
        run_steps("cotta", task, images, lr=0.01, decay=0.9, restore=0, hard_labels=hard),
        build_model(0, task=task),
    )
    source, teacher, weights = build_model(0, task=task), build_model(0, task=task), list(student.parameters())

    def compute_target():
        p = compute_logits(source, images).softmax(1)
        uncertain = p.amax(1, keepdim=True) < (0.84 if task.is_binary else 0.69)
        assert 0.05 < uncertain.double().mean() < 0.95
        averaged = literal.compute_view_logits(teacher, images).softmax(2).mean(0)
        return torch.where(uncertain, averaged, compute_logits(teacher, images).softmax(1)).detach()

    target = compute_target().argmax(1) if hard else compute_target()
    assert_adam_step(
        adapter, student, weights, grad(cross_entropy(compute_logits(student, images), target), weights), 0.01
    )
    add_to_parameters(
        teacher.parameters(), [new - old for new, old in zip(weights, source.parameters(), strict=True)], 0.1
    )
    assert_predicts(adapter, images, compute_target().log())


def test_memo(task, images):
    adapter, network = (
        run_steps("memo", task, images, lr=0.01, views=5),
        build_model(1 / 17, detach=True, correction=1, task=task),
    )
    torch.manual_seed(SEED)
    losses = []
    for image in images:
        logits, seen = literal.compute_aligned_logits(network, torch.stack([image] * 5), Views.draw(5))
        mean = (logits.softmax(1) * seen).sum(0)[:, seen.any(0)[0]] / seen.sum(0)[seen.any(0)]
        losses.append(-(mean * mean.log()).sum(0).mean())
    add_to_parameters(network.parameters(), grad(sum(losses) / len(images), list(network.parameters())), -0.01)
    assert_same_step(adapter, network)
    assert_predicts(adapter, images, compute_logits(network, images))


def compute_class_mean_entropy(p):
    entropies, classes = compute_entropy(p)[0], p.argmax(0)
    return torch.stack([entropies[classes == index].mean() for index in classes.unique()]).mean()


def test_intent(task, images):
    """The test statistics come from one training-mode pass at momentum 1, as in the authors' code."""
    source, measured = build_tiny_detector(task=task).double().network, build_tiny_detector(task=task).double().network
    for layer in measured.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.training, layer.momentum = True, 1.0
    compute_logits(measured, images)
    blends = []
    for weight in (0, 0.2, 0.4, 0.6, 0.8, 1):
        network = build_tiny_detector(task=task).double().network
        for buffer, old, new in zip(network.buffers(), source.buffers(), measured.buffers(), strict=True):
            buffer.copy_((1 - weight) * old + weight * new)
        blends.append(compute_logits(network, images).softmax(1))
    blends = torch.stack(blends)
    expected = []
    for six in blends.unbind(1):
        scores = torch.stack(list(map(compute_class_mean_entropy, six)))
        weights = ((scores.max() - scores) / (scores.max() - scores.min())).softmax(0)
        expected.append(sum(weight * p for weight, p in zip(weights, six, strict=True)).log())
    assert_predicts(run_steps("intent", task, images), images, torch.stack(expected))


def test_grata(task, images):
    adapter, network = run_steps("grata", task, images, lr=0.01), build_model(1, task=task)
    p, weights = compute_logits(network, images).softmax(1), list_norm_parameters(network)
    first = grad((-p * p.log())[:, 1:].sum(1).mean(), weights)
    moved = build_model(1, task=task)
    add_to_parameters(list_norm_parameters(moved), first, -1)
    views = [compute_logits(moved, images.flip(axes)).flip(axes) for axes in ([], [2], [3], [2, 3])]
    views += [compute_logits(moved, images.mT.flip(axis)).flip(axis).mT for axis in (2, 3)]
    target = torch.stack(views).softmax(2).mean(0).detach()
    torch.manual_seed(SEED)
    second = grad(cross_entropy(compute_logits(moved, distort(images)), target), list_norm_parameters(moved))
    cosine = (
        flatten_tensors(first)
        @ flatten_tensors(second)
        / flatten_tensors(first).norm()
        / flatten_tensors(second).norm()
    )
    assert_adam_step(adapter, network, weights, second, 0.01 * (1 + cosine) ** 2 / 4)


@pytest.mark.parametrize("side", [1, 2, 3])
def test_vptta_through_a_stream(task, side):
    """Six images, so that the memory of three fills, is searched and overflows."""
    stream = generate_images(6, (32, 40))
    adapter = create_session("vptta", task=task, side=side, memory=3, neighbours=2, lr=0.05).adapter
    multiplier = torch.ones(3, side, side, dtype=torch.float64, requires_grad=True)
    optimizer, memory = torch.optim.Adam([multiplier], 0.05, betas=(0.9, 0.99)), []
    for position, image in enumerate(stream.split(1), start=1):
        network = build_model(
            1 / (math.sqrt(position) / 5 + 1), detach=True, encoder_only=True, correction=1, task=task
        )
        key, start = literal.apply_prompt(image, multiplier)[1].flatten(), torch.ones_like(multiplier)
        if len(memory) >= 2:
            scored = [(float(key @ other / key.norm() / other.norm()), prompt) for other, prompt in memory[-3:]]
            nearest = sorted(scored, key=lambda pair: pair[0])[-2:]
            start = sum(math.exp(s / 0.2) * p for s, p in nearest) / sum(math.exp(s / 0.2) for s, _ in nearest)
        multiplier.data.copy_(start)
        compute_logits(network, literal.apply_prompt(image, multiplier)[0])
        gaps = [
            (maps.mean((0, 2, 3)) - mean).abs().mean()
            + ((maps.var((0, 2, 3)) + 1e-5).sqrt() - (variance + 1e-5).sqrt()).abs().mean()
            for maps, mean, variance in (block[1].last for block in network.encoder)
        ]
        (multiplier.grad,) = grad(sum(gaps) / 2, multiplier)
        optimizer.step()
        memory.append((key, multiplier.detach().clone()))
        adapter.adapt(image)
        assert_close(adapter.gain.detach().double() + 1, multiplier.detach(), atol=2e-4, rtol=0)
        assert_predicts(adapter, image, compute_logits(network, literal.apply_prompt(image, multiplier)[0]))
    assert torch.equal(
        flatten_tensors(adapter.model.parameters()), flatten_tensors(build_tiny_detector(task=task).parameters())
    )
