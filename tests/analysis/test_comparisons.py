"""Tasks, training seeds, domains, baselines and swept options, through the CSV and the text tables."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic_cells import (
    CLASS_TASK,
    POLYP_TASK,
    create_context,
    create_records,
    create_spec,
    write_cell,
    write_option_sweep,
    write_sweep,
)

from tta_bench.analysis.study import load_study
from tta_bench.api.load_results import load_results
from tta_bench.api.table import table
from tta_bench.core.errors import InputError
from tta_bench.report.tables import format_summary_html
from tta_bench.report.text import format_number, format_signed


def load_shown(results, **options):
    frame = load_results(results, **options)
    return frame[frame.shown]


def test_each_task_follows_its_own_metric(tmp_path):
    contexts = {
        "ber": create_context("a"),
        "dice": create_context("b", task=POLYP_TASK),
        "miou": create_context("c", task=CLASS_TASK),
    }
    for context in contexts.values():
        write_sweep(tmp_path, context, {"tent": 0.5})
    frame = load_shown(tmp_path)
    for key, context in contexts.items():
        _, (source, tent) = zip(*frame[frame.dataset == context.dataset].iterrows(), strict=True)
        assert (tent.metric, tent.change_verdict) == (key, "better")
        assert tent.change == pytest.approx(tent[key] - source[key]) and (tent.change < 0) == (key == "ber")
    assert [comparison.metric.key for comparison in load_study(tmp_path, metric="ber").comparisons] == [
        "ber",
        "ber",
        "miou",
    ]
    assert all(f"### {title} (%) and change" in table(tmp_path) for title in ("Pooled BER", "Dice", "mIoU"))


@pytest.mark.parametrize("task", [POLYP_TASK, CLASS_TASK])
def test_other_tasks_never_mention_shadows(tmp_path, task):
    write_sweep(tmp_path, create_context("a", task=task), {"tent": 0.5, "tent-lr0": 0})
    write_sweep(tmp_path, create_context("b", task=task, protocol="online"), {})
    metrics = [None, "ber"] if task.is_binary else [None]
    outputs = [
        table(tmp_path, format=output_format, metric=metric, paper=paper)
        for output_format in ("markdown", "csv")
        for metric in metrics
        for paper in (False, True)
    ]
    assert "shadow" not in "".join(outputs).lower()
    assert ("IoU by class" in outputs[0]) == (not task.is_binary)


def test_metric_that_results_lack_is_refused(tmp_path):
    write_sweep(tmp_path, create_context(task=CLASS_TASK), {"tent": 0.5})
    with pytest.raises(InputError, match="needs two classes"):
        table(tmp_path, metric="ber")
    with pytest.raises(InputError, match="again with --metric hd95"):
        table(tmp_path, metric="hd95")
    write_sweep(tmp_path, create_context(task=CLASS_TASK), {"bn": 0.5}, distances=True)
    frame = load_shown(tmp_path, metric="hd95").set_index("method")
    assert frame.change["bn"] < 0 and frame.change_verdict["bn"] == "better" and np.isnan(frame.change["tent"])
    assert "tent: HD95 was not recorded" in table(tmp_path, metric="hd95")


def test_ber_variants_keep_the_released_change_columns(tmp_path):
    write_sweep(tmp_path, create_context(), {"tent": 0.5})
    assert table(tmp_path, format="csv", metric="ber_image") == table(tmp_path, format="csv")


def test_training_seeds_form_one_comparison(tmp_path):
    # The source models differ far more than the method's gain, which only pairing by training seed detects.
    for train_seed, missed in enumerate((20, 40, 90)):
        context = create_context(images=12, train_seed=train_seed)
        for seed in range(2 if train_seed == 0 else 1):
            for method, epoch, gain in (("source", 0, 0), ("tent", 1, 4 + 4 * seed - 2 * (train_seed == 0))):
                counts = [[[[100, 0], [missed - gain, 100 - missed + gain]]] * 12]
                write_cell(tmp_path, create_spec(context, method, seed, 1), create_records(counts, [epoch]))
    [comparison] = load_study(tmp_path).comparisons
    change = comparison.compute_change(comparison.entries[1], comparison.metric)
    assert (change.estimate, change.low, change.high) == pytest.approx((-2, -2, -2))
    text = table(tmp_path)
    assert "25.00 ± 18.03" in text and "23.00 ± 18.03" in text and "over 3 training seeds" in text
    assert "from one training seed" not in text
    frame = load_results(tmp_path)
    assert list(frame[frame.method == "tent"].train_seed) == [0, 0, 1, 2]
    assert list(frame[frame.method == "tent"].change) == pytest.approx([-1, -3, -2, -2])
    assert frame.comparison.nunique() == 1 and frame.context.nunique() == 3


def test_training_seeds_of_older_training_data_are_superseded(tmp_path):
    write_sweep(tmp_path, create_context(), {}, train_seeds=(0, 1))
    newer = create_context(model_digest="edited training data", train_seed=0)
    write_cell(tmp_path, create_spec(newer, "source", requested_at=2.0))
    study = load_study(tmp_path)
    assert [comparison.train_seeds for comparison in study.comparisons] == [[0]] and len(study.excluded_cells) == 2


def test_unfinished_training_seed_is_named(tmp_path):
    write_sweep(tmp_path, create_context(), {"tent": 0.2}, train_seeds=(0,))
    write_sweep(tmp_path, create_context(), {}, train_seeds=(1,))
    write_cell(tmp_path, create_spec(create_context(train_seed=1), "tent"), status="failed")
    text = table(tmp_path)
    assert "tent, seed 0 of training seed 1: failed" in text and "tent: over 1 of the 2 seeds" in text
    assert "tent: its change is from one training seed" in text


def test_deviation_is_omitted_for_what_cannot_vary(tmp_path):
    context = create_context(images=1)
    for seed in range(2):
        for method, epoch, missed in (("source", 0, 20), ("bn", 1, 10), ("tent", 1, 10 + 2 * seed)):
            counts = [[[[100, 0], [missed, 100 - missed]]]]
            write_cell(tmp_path, create_spec(context, method, seed, 1), create_records(counts, [epoch]))
    text = table(tmp_path)
    assert [line.split("|")[1].strip() for line in text.splitlines() if line.startswith("|") and "±" in line] == [
        "tent"
    ]
    assert "over 2 adaptation seeds of one source model" in text


def test_table_with_both_kinds_of_seeds_says_which_column_has_which(tmp_path):
    write_sweep(tmp_path, create_context("a"), {"tent": 0.2}, train_seeds=(0, 1))
    write_sweep(tmp_path, create_context("b"), {"tent": 0.2}, seeds=(0, 1))
    text = table(tmp_path, paper=True)
    assert "On a: Mean ± standard deviation over 2 training seeds" in text
    assert "On b: Mean ± standard deviation over 2 adaptation seeds" in text


def test_domain_sequence_has_stages_and_forgetting(tmp_path):
    context = create_context("day", task=CLASS_TASK, protocol="continual", domains=("dusk", "night"), rounds=2)
    write_sweep(tmp_path, context, {"tent": 0.5})
    tent = load_results(tmp_path).query("method == 'tent'")
    assert list(tent.dataset) == ["dusk", "night", "dusk", "night", "day"]
    assert list(tent["round"]) == [1, 1, 2, 2, 2] and set(tent.images) == {40}
    assert list(tent.forgetting) == [False] * 4 + [True]
    assert list(tent.change_verdict) == ["better"] * 4 + ["worse"]
    text = table(tmp_path)
    assert "stage 2: dusk, round 2" in text and "### Forgetting, in mIoU" in text and "Scored on 40 images" in text


def test_mixed_stream_scores_each_domain(tmp_path):
    context = create_context("day", images=2, protocol="mixed", domains=("dusk", "night"))
    counts = [[[[100, 0], [missed, 100 - missed]] for missed in (10, 50, 70, 30)]]
    write_cell(tmp_path, create_spec(context, "source"), create_records(counts, [0], list("abab"), stages=[0, 1, 1, 0]))
    frame = load_results(tmp_path)
    assert list(zip(frame.dataset, frame.ber, frame.forgetting, strict=True)) == [
        ("dusk", 10, False),
        ("night", 30, False),
    ]


def test_prediction_time_separates_tables_and_is_stated(tmp_path):
    for predict in ("after", "before"):
        write_sweep(tmp_path, create_context(protocol="online", predict=predict), {"tent": 0.2})
    for paper in (False, True):
        after, before = table(tmp_path, paper=paper).split("###")[1:]
        assert "predicted after its update" in after and "predicted before its update" in before
    assert list(load_results(tmp_path).predict) == ["after"] * 2 + ["before"] * 2


def test_baseline_replaces_source_at_the_same_epoch(tmp_path):
    write_sweep(tmp_path, create_context(), {"tent": 0.5, "mine": 0.2}, requested_epochs=(1, 5))
    frame = load_shown(tmp_path, baseline="tent").set_index(["method", "epoch"])
    for key, baseline_epoch in ((("mine", 1), 1), (("mine", 5), 5), (("source", 0), 5)):
        assert frame.change[key] == pytest.approx(frame.ber[key] - frame.ber["tent", baseline_epoch])
        assert frame.change_verdict[key] == "worse"
    assert frame.change["tent"].isna().all() and set(frame.baseline) == {"tent"}
    text = table(tmp_path, baseline="tent")
    assert "change from tent" in text and format_signed(frame.change_low["mine", 5]) in text
    with pytest.raises(InputError, match="Did you mean 'tent'"):
        table(tmp_path, baseline="tnet")


def test_baseline_with_several_variants_needs_its_label(tmp_path):
    write_option_sweep(tmp_path, create_context(), "tent", "lr", {1e-4: 0.1, 1e-2: 0.3})
    write_sweep(tmp_path, create_context("other"), {"bn": 0.1})
    with pytest.raises(InputError, match=r"ambiguous.*'tent \(lr=0.0001\)', 'tent \(lr=0.01\)'"):
        table(tmp_path, baseline="tent")
    assert "There is no finished tent (lr=0.01) result" in table(tmp_path, baseline="tent (lr=0.01)")


def test_swept_values_sort_as_numbers(tmp_path):
    rates = [5e-5, 1e-4, 0.02, 2.0, 10.0]
    for batch_size in (1, 4, 12):
        write_option_sweep(
            tmp_path, create_context(protocol="online", batch_size=batch_size), "tent", "lr", dict.fromkeys(rates, 0)
        )
    comparisons = load_study(tmp_path).comparisons
    assert [comparison.context.batch_size for comparison in comparisons] == [1, 4, 12]
    assert [entry.spec.options["lr"] for entry in comparisons[0].entries[1:]] == rates
    assert [float(text[3:]) for text in load_results(tmp_path).options[1:6]] == rates


def test_non_square_size_is_written_as_given(tmp_path):
    for size in (256, (360, 480)):
        write_sweep(tmp_path, create_context(size=size), {})
    assert list(load_results(tmp_path)["size"]) == ["256", "360x480"] and "360x480 px" in table(tmp_path)


def test_records_of_another_class_count_are_damaged(tmp_path):
    spec = create_spec(create_context(images=1, task=CLASS_TASK), "source")
    write_cell(tmp_path, spec, create_records([[[[1, 0], [0, 1]]]], [0]))
    write_cell(tmp_path, replace(spec, seed=1), create_records(np.ones((1, 1, 3, 3)), [0]))
    assert list(load_results(tmp_path).status) == ["damaged"] * 2


def test_sparse_comparisons_get_a_table_of_their_own(tmp_path):
    for dataset in "ab":
        write_sweep(
            tmp_path, create_context(dataset, "small"), dict.fromkeys(("bn", "eta", "sar", "tent"), 0.1), epochs=1
        )
        write_sweep(tmp_path, create_context(dataset, "large"), {"bn": 0.1}, epochs=1)
    text = table(tmp_path)
    assert "not run" not in text and text.count("### Pooled BER (%): episodic") == 2


def test_zero_has_no_sign():
    assert [format_signed(value) for value in (-0.004, 0.004, -0.006)] == ["0.00", "0.00", "-0.01"]
    assert format_number(-0.001) == "0.00"


def test_summary_html_escapes_names(tmp_path):
    markup = format_summary_html(write_sweep(tmp_path, create_context("<i>"), {"<u>": 0.1}), "dice")
    assert "<td>&lt;u&gt;</td>" in markup and "Dice" in markup and "<i>" not in markup
