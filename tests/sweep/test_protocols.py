"""Whole sweeps against independent loops, and what may never change a number."""

import shutil
from itertools import batched

import numpy as np
import pytest
import torch
from layouts import write_dataset
from PIL import Image
from sweep_helpers import BUILT_IN, load_histograms, run_sweep
from tiny import DEVICES
from torch.nn import functional as F

import tta_bench
from tta_bench.metrics.binary import threshold_histograms

PROTOCOLS = "episodic,offline,online,continual"


class ReferenceTent:
    """An independent TENT that shares only the weights with tta-bench.

    An image is a name in `data`, or a dataset's directory and a name.
    """

    def __init__(self, checkpoint, data):
        self.network, self.data = tta_bench.load_detector(checkpoint).network, data
        norms = [layer for layer in self.network.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
        self.optimizer = torch.optim.Adam([p for layer in norms for p in layer.train().parameters()], 0.05)

    def open_file(self, kind, image):
        directory, name = image if isinstance(image, tuple) else (self.data, image)
        return Image.open(directory / f"test/{kind}/{name}.png")

    def compute_logits(self, names, brightness):
        images = [self.open_file("images", name).resize((32, 32), Image.BILINEAR) for name in names]
        pixels = (np.stack(images) + 255.0 * brightness).clip(0, 255) / 255
        return F.interpolate(self.network(torch.tensor(pixels).float().permute(0, 3, 1, 2)), 32, mode="bilinear")

    def take_step(self, names, brightness=0):
        """Return the logits that the step descends on."""
        self.optimizer.zero_grad()
        logits = self.compute_logits(names, brightness)
        torch.distributions.Bernoulli(logits=logits).entropy().mean().backward()
        self.optimizer.step()
        return logits

    def count_pixels(self, names, brightness=0, logits=None):
        logits = self.compute_logits(names, brightness) if logits is None else logits
        predictions = F.interpolate(logits, 48, mode="bilinear")[:, 0].detach().numpy() > 0
        masks = [np.array(self.open_file("masks", name)) > 127 for name in names]
        return [np.bincount(codes.ravel(), minlength=4).reshape(2, 2) for codes in 2 * np.array(masks) + predictions]


def run_tent(data, out, checkpoint, **options):
    return run_sweep(data, out, checkpoint=checkpoint, set=["tent.lr=0.05"], **options).cells[1].load_records()


def assert_same_counts(records, expected):
    # A pixel within rounding of the threshold may fall either way.
    assert np.abs(threshold_histograms(records.histograms) - np.array(expected)).max() <= 1


def test_episodic_is_a_fresh_model_for_each_image(data, tmp_path, tiny_checkpoint):
    records, expected = run_tent(data, tmp_path, tiny_checkpoint), [[], []]
    for name in records.names:
        reference = ReferenceTent(tiny_checkpoint, data)
        for epoch in expected:
            reference.take_step([name])
            epoch += reference.count_pixels([name])
    assert_same_counts(records, expected)
    assert (records.forward[:, 0].tolist(), records.backward[:, 0].tolist()) == ([2, 3], [1, 2])


def test_offline_scores_the_whole_set_after_each_pass_and_keeps_the_short_batch(data, tmp_path, tiny_checkpoint):
    records, reference = (
        run_tent(data, tmp_path, tiny_checkpoint, protocols="offline"),
        ReferenceTent(tiny_checkpoint, data),
    )
    batches, expected = [records.names[:4], records.names[4:]], []
    for _ in range(2):
        for batch in batches:
            reference.take_step(batch)
        expected.append([counts for batch in batches for counts in reference.count_pixels(batch)])
    assert_same_counts(records, expected)


def test_continual_keeps_its_state_across_shifts_and_then_only_predicts_clean_images(data, tmp_path, tiny_checkpoint):
    records = run_tent(data, tmp_path, tiny_checkpoint, protocols="continual", shifts="brightness:0.2,brightness:-0.2")
    reference, expected = ReferenceTent(tiny_checkpoint, data), []
    for stage, (brightness, steps) in enumerate([(0.2, 2), (-0.2, 2), (0, 0)]):
        names = records.names[records.stages == stage]
        for batch in (names[:4], names[4:]):
            for _ in range(steps):
                reference.take_step(batch, brightness)
            expected += reference.count_pixels(batch, brightness)
    assert_same_counts(records, [expected])


@pytest.fixture(scope="module")
def other_domain(tmp_path_factory):
    """Other images than those of `data`, under the same names."""
    return write_dataset(tmp_path_factory.mktemp("domain") / "other", {"test": 5}, seed=1)


def test_domains_carry_state_through_their_rounds_and_then_only_predict_the_source(
    data, other_domain, tmp_path, tiny_checkpoint
):
    options = {"protocols": "continual", "domains": [other_domain, data], "rounds": 2, "epochs": 1}
    records = run_tent(data, tmp_path, tiny_checkpoint, **options)
    assert np.bincount(records.stages).tolist() == [5, 6, 5, 6, 6]
    reference, expected = ReferenceTent(tiny_checkpoint, data), []
    for stage, directory in enumerate([other_domain, data, other_domain, data, data]):
        for batch in batched([(directory, name) for name in records.names[records.stages == stage]], 4, strict=False):
            if stage < 4:
                reference.take_step(batch)
            expected += reference.count_pixels(batch)
    assert_same_counts(records, [expected])


def test_mixed_batches_span_domains_and_each_row_keeps_its_own_mask(data, other_domain, tmp_path, tiny_checkpoint):
    options = {"protocols": "mixed", "domains": [other_domain, data], "epochs": 1, "save_masks": True}
    records = run_tent(data, tmp_path, tiny_checkpoint, **options)
    images = [([other_domain, data][stage], name) for stage, name in zip(records.stages, records.names, strict=True)]
    assert len(set(images)) == len(images) == 11 and np.count_nonzero(np.diff(records.stages)) > 1
    reference, expected = ReferenceTent(tiny_checkpoint, data), []
    for batch in batched(images, 4, strict=False):
        reference.take_step(batch)
        expected += reference.count_pixels(batch)
    assert_same_counts(records, [expected])
    assert len(list(tmp_path.glob("cells/*tent*/masks/epoch-1/stage-[01]/*.png"))) == 11


def test_mixed_with_one_stage_equals_online(data, tmp_path, tiny_checkpoint):
    cells = run_sweep(data, tmp_path, checkpoint=tiny_checkpoint, methods="tica", protocols="online,mixed").cells
    online, mixed = (cell.load_records().histograms for cell in cells if cell.spec.method == "tica")
    assert np.array_equal(online, mixed)


@pytest.mark.parametrize(("protocol", "steps"), [("online", 1), ("online", 3), ("continual", 1), ("mixed", 2)])
def test_predict_before_scores_the_logits_that_the_last_step_descends_on(
    data, tmp_path, tiny_checkpoint, protocol, steps
):
    records = run_tent(data, tmp_path, tiny_checkpoint, protocols=protocol, predict="before", epochs=steps)
    reference, expected = ReferenceTent(tiny_checkpoint, data), []
    for batch in (records.names[:4], records.names[4:6]):
        for _ in range(steps):
            logits = reference.take_step(batch)
        expected += reference.count_pixels(batch, logits=logits)
    for batch in (records.names[6:10], records.names[10:]) if protocol == "continual" else ():
        expected += reference.count_pixels(batch)
    assert_same_counts(records, [expected])
    assert records.forward[0, :6].tolist() == records.backward[0, :6].tolist() == [steps] * 6


@pytest.mark.parametrize("method", ["tica", "sar"])
def test_predict_before_takes_the_same_steps_as_after(data, tmp_path, tiny_checkpoint, method):
    options = {"checkpoint": tiny_checkpoint, "methods": method, "protocols": "continual", "set": [f"{method}.lr=0.02"]}
    after, before = (
        run_sweep(data, tmp_path, predict=predict, **options).cells[1].load_records().histograms[0]
        for predict in ("after", "before")
    )
    assert not np.array_equal(before[:6], after[:6]) and np.array_equal(before[6:], after[6:])


def test_online_resets_at_each_shift_and_its_order_comes_from_the_seed(data, tmp_path):
    run_sweep(data, tmp_path / "both", protocols="online", shifts="noise:0.1,none")
    cells = run_sweep(data, tmp_path / "one", protocols="online", seeds="0,1").cells
    key = ("tent", "online", ("none",), 0, 2)
    assert load_histograms(tmp_path / "both")[key] == load_histograms(tmp_path / "one")[key]
    first, second = (list(cell.load_records().names) for cell in cells if cell.spec.method == "tent")
    assert first != second and sorted(first) == sorted(second)


def test_an_images_episode_does_not_depend_on_those_before_it(data, tmp_path, tiny_checkpoint):
    subset = shutil.copytree(data / "test", tmp_path / "subset", ignore=shutil.ignore_patterns("test-00[0-3].png"))
    full_cell, subset_cell = (
        run_sweep(path, tmp_path / "out", checkpoint=tiny_checkpoint, methods="tica").cells[1]
        for path in (data, subset)
    )
    assert np.array_equal(full_cell.load_records().histograms[:, 4:], subset_cell.load_records().histograms)


def load_predictions(out):
    return {
        (path.parts[-4][:-17], *path.parts[-2:]): path.read_bytes() for path in out.glob("cells/*/masks/*/*.png")
    } | {key: np.sum(histograms, axis=2).tolist() for key, histograms in load_histograms(out).items()}


def test_no_prediction_depends_on_the_test_masks_or_on_the_order_of_methods(data, noisy_data, tmp_path):
    options = {"protocols": PROTOCOLS, "save_masks": True, "images": False}
    assert not run_sweep(data, tmp_path / "true", methods=BUILT_IN, **options).failed
    run_sweep(noisy_data, tmp_path / "noise", methods=BUILT_IN[::-1], **options)
    assert len(load_histograms(tmp_path / "true")) == 4 * len(BUILT_IN)
    assert load_histograms(tmp_path / "true") != load_histograms(tmp_path / "noise")
    assert load_predictions(tmp_path / "true") == load_predictions(tmp_path / "noise")


def test_controls_add_views_and_an_lr0_cell_that_changes_only_the_statistics(data, tmp_path):
    run_sweep(data, tmp_path, methods="tent,bn", controls=True, set=["bn.prior=0", "tent.lr=0.05"])
    histograms = {key[0]: np.array(values) for key, values in load_histograms(tmp_path).items()}
    assert set(histograms) == {"source", "tent (lr=0.05)", "tent-lr0", "bn (prior=0)", "views"}
    assert (
        np.abs(threshold_histograms(histograms["tent-lr0"]) - threshold_histograms(histograms["bn (prior=0)"])).max()
        <= 1
    )
    assert not np.array_equal(histograms["tent-lr0"], histograms["tent (lr=0.05)"])


def test_a_method_that_needs_source_images_is_not_applicable_without_them(data, tmp_path, tiny_checkpoint):
    options = {"checkpoint": tiny_checkpoint, "methods": "eata"}
    outcome = run_sweep(data / "test", tmp_path, **options).cells[1].outcome
    assert outcome.status == "not applicable" and "--train-on" in outcome.reason
    unseen_data = write_dataset(tmp_path / "unseen_data", {"train": 2, "test": 2}, seed=1)
    assert run_sweep(unseen_data, tmp_path, **options).cells[1].outcome.status == "not applicable"
    assert run_sweep(data, tmp_path, **options).cells[1].outcome.status == "done"
    assert run_sweep(data / "test", tmp_path, train_on=data, **options).cells[1].outcome.status == "done"


def test_all_methods_run_under_all_protocols_on_real_photographs(photographs, data, tmp_path):
    options = {"methods": BUILT_IN, "protocols": PROTOCOLS, "limit": 5, "epochs": 1, "train_on": data}
    cells = run_sweep(photographs / "sbu-mini", tmp_path, **options).cells
    assert [cell.outcome.status for cell in cells] == ["done"] * 4 * len(BUILT_IN)


@pytest.mark.cuda
@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
def test_a_gpu_changes_a_sweep_by_rounding_only(data, tmp_path, tiny_checkpoint):
    options = {"checkpoint": tiny_checkpoint, "methods": BUILT_IN, "protocols": PROTOCOLS, "workers": 1}
    for device in DEVICES:
        assert not run_sweep(data, tmp_path / device, device=device, **options).failed
    cpu, cuda = (tta_bench.load_results(tmp_path / device).ber for device in DEVICES)
    assert list(cuda) == pytest.approx(list(cpu), abs=0.05)
