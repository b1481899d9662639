"""Graph replay gives the eager numbers, or falls back to eager execution: emulated on a CPU, and real on a GPU."""

import importlib
import itertools
import random
import weakref
from dataclasses import astuple

import numpy as np
import pytest
import torch
from emulated_graphs import EmulatedGraph, EmulatedStream
from tiny import CLASS_TASK, DEVICES, create_session, create_workload, generate_images

from tta_bench import Adapter, draw_random
from tta_bench.backends.graphs import GRAPH_STREAMS, CudaGraphStream
from tta_bench.backends.timing import Timestamp
from tta_bench.core.protocols import PROTOCOLS
from tta_bench.core.registry import METHODS
from tta_bench.core.tasks import SHADOW_TASK
from tta_bench.engine import runner
from tta_bench.engine.capture_check import find_capture_obstacle
from tta_bench.engine.captured_call import CapturedCall, EagerReference, ReplayError
from tta_bench.engine.graph_session import GraphSession
from tta_bench.engine.protocols import run_protocol
from tta_bench.engine.runner import Engine, run_workload
from tta_bench.methods.tent import Tent

CAPTURABLE = ["source", "bn", "tent", "eta", "eata", "tica", "tica-released", "views", "intent", "memo", "selfcal"]
parametrize_device = pytest.mark.parametrize("device", DEVICES)
parametrize_task = pytest.mark.parametrize("task", [SHADOW_TASK, CLASS_TASK], ids=["binary", "multi-class"])


@pytest.fixture(autouse=True)
def emulated_graphs(monkeypatch):
    monkeypatch.setitem(GRAPH_STREAMS, "cpu", EmulatedStream)
    monkeypatch.setattr(runner, "EPISODES_PER_REPLICA", 1)
    monkeypatch.setattr(runner, "MAX_CONCURRENCY", 3)


def run_engine(session, protocol, engine, image_count=7):
    """Return the engine that ran, its messages, all logits, and all pass counts."""
    size = 32 if session.logit_count == 1 else (24, 40)
    workload, predictions, messages = create_workload(protocol, image_count, size=size), [], []

    def collect_predictions(session_interface, engine):
        device = session.source.device
        results = run_protocol(workload.protocol, session_interface, workload.batches, workload.epochs, device)
        predictions[:] = [prediction for _, prediction in results]

    summary = run_workload(session, workload, engine, collect_predictions, messages.append)
    costs = [astuple(prediction.read_cost()) for prediction in predictions]
    assert all(seconds > 0 for seconds, *_ in costs)
    logits = torch.cat([prediction.logits for prediction in predictions])
    return summary.engine, messages, logits, [pass_counts for _, *pass_counts in costs]


@parametrize_device
@pytest.mark.parametrize(("protocol", "concurrency"), [("episodic", 3), *((name, 1) for name in PROTOCOLS)])
@pytest.mark.parametrize("method", CAPTURABLE)
@parametrize_task
def test_replay_equals_eager(method, task, protocol, concurrency, device, monkeypatch):
    monkeypatch.setattr(runner, "MAX_CONCURRENCY", concurrency)
    options = {"task": task} | ({"lr": 0.01} if hasattr(METHODS.get(method).Options, "lr") else {})
    _, _, expected_logits, expected_passes = run_engine(create_session(method, device, **options), protocol, "eager")
    engine, messages, logits, passes = run_engine(create_session(method, device, **options), protocol, "graph")
    assert (engine, messages) == (Engine("graph", concurrency), [])
    assert torch.equal(logits, expected_logits) and passes == expected_passes


@parametrize_device
@pytest.mark.parametrize("protocol", ["episodic", "online"])
@pytest.mark.parametrize("method", ["tent", "eta"])
def test_sgd_is_capturable(method, protocol, device):
    (_, _, expected_logits, _), (engine, _, logits, _) = (
        run_engine(create_session(method, device, lr=0.1, optimizer="sgd"), protocol, requested)
        for requested in ("eager", "graph")
    )
    assert engine.name == "graph" and torch.equal(logits, expected_logits)


@parametrize_device
@pytest.mark.parametrize("protocol", ["episodic", "online"])
@pytest.mark.parametrize("method", sorted({*METHODS.list_names()} - {*CAPTURABLE}))
def test_other_methods_fall_back_with_their_line(method, protocol, device):
    _, _, expected_logits, _ = run_engine(create_session(method, device), protocol, "eager", 4)
    engine, (message,), logits, _ = run_engine(create_session(method, device), protocol, "graph", 4)
    assert engine == Engine() and f"{method}.py:" in message
    assert torch.equal(logits, expected_logits)


class ClassCounter(Tent):
    step_count = 0

    def loss(self, logits):
        ClassCounter.step_count += 1
        return super().loss(logits + ClassCounter.step_count // 9)


class InstanceCounter(Tent):
    step_count = 0

    def loss(self, logits):
        self.step_count += 1
        return super().loss(logits + self.step_count // 7)


class IteratorCounter(Tent):
    def setup(self):
        super().setup()
        self.offsets = (index // 7 for index in itertools.count())

    def loss(self, logits):
        return super().loss(logits + next(self.offsets))


class DecayedMomentum(Adapter):
    def adapt(self, images):
        self.model.encoder[0][1].eps *= 2


class ReboundTensor(Tent):
    offset = 0

    def loss(self, logits):
        self.offset = 0.5 * self.offset + logits.detach().mean()
        return super().loss(logits + self.offset)


class HostRandom(Tent):
    def loss(self, logits):
        offset = random.random()
        return super().loss(logits + offset)


class DeviceRandom(Tent):
    def loss(self, logits):
        offset = torch.randn_like(logits)
        return super().loss(logits + offset)


class ReadsItem(Tent):
    def loss(self, logits):
        offset = logits.mean().item()
        return super().loss(logits + offset)


class ReadsNumpy(Tent):
    def loss(self, logits):
        offset = float(logits.detach().cpu().numpy().mean())
        return super().loss(logits + offset)


class IndexesByMask(Tent):
    def loss(self, logits):
        return super().loss(logits)[logits > 0]


class ReadsItemInSecondStep(Tent):
    has_stepped = False

    def loss(self, logits):
        offset = logits.mean().item() if self.has_stepped else 0
        self.has_stepped = True
        return super().loss(logits + offset)


class DrawsInputs(Tent):
    supports_multiclass = True

    def loss(self, logits):
        return super().loss(logits + draw_random(lambda: torch.randn(32, 32) + random.random(), logits.device))


UNCAPTURABLE_LINES = {
    ClassCounter: "ClassCounter.step_count += 1",
    InstanceCounter: "self.step_count += 1",
    IteratorCounter: "self.offsets",
    DecayedMomentum: "eps *= 2",
    ReboundTensor: "self.offset = 0.5",
    HostRandom: "offset = random.random()",
    DeviceRandom: "offset = torch.randn_like(logits)",
    ReadsItem: "offset = logits.mean().item()",
    ReadsNumpy: ".cpu().numpy()",
    IndexesByMask: "[logits > 0]",
    ReadsItemInSecondStep: "offset = logits.mean().item() if",
}
# State on `self` starts afresh in each episode, so a whole captured episode reproduces it.
CAPTURABLE_AS_EPISODES = (InstanceCounter, IteratorCounter, DecayedMomentum, ReboundTensor)


@parametrize_device
@pytest.mark.parametrize("protocol", ["episodic", "offline", "online"])
@pytest.mark.parametrize("method", UNCAPTURABLE_LINES)
def test_python_state_random_draws_and_synchronization_fall_back(method, protocol, device):
    results = {}
    for requested in ("eager", "graph"):
        session = create_session(method, device)
        ClassCounter.step_count = 0
        engine, messages, results[requested], _ = run_engine(session, protocol, requested)
    is_replayed = protocol == "episodic" and method in CAPTURABLE_AS_EPISODES
    assert (engine.name, len(messages)) == (("graph", 0) if is_replayed else ("eager", 1))
    assert torch.equal(results["graph"], results["eager"])


@parametrize_device
@pytest.mark.parametrize("protocol", ["episodic", "online"])
def test_draw_random_is_an_input_of_the_graph(protocol, device):
    _, _, expected_logits, _ = run_engine(create_session(DrawsInputs, device), protocol, "eager")
    engine, _, logits, _ = run_engine(create_session(DrawsInputs, device), protocol, "graph")
    assert engine.name == "graph" and torch.equal(logits, expected_logits)


@pytest.mark.parametrize("method", UNCAPTURABLE_LINES)
def test_obstacle_names_the_line(method):
    obstacle = find_capture_obstacle(create_session(method), generate_images())
    assert "test_graph_session.py:" in obstacle and UNCAPTURABLE_LINES[method] in obstacle


@parametrize_task
@pytest.mark.parametrize("method", [*CAPTURABLE, DrawsInputs])
def test_capturable_method_has_no_obstacle(method, task):
    assert find_capture_obstacle(create_session(method, task=task), generate_images()) is None


@parametrize_device
@pytest.mark.parametrize("protocol", ["episodic", "online"])
@pytest.mark.parametrize("first_wrong_replay", [0, 10], ids=["from the start", "in the middle"])
def test_wrong_replay_is_detected(protocol, first_wrong_replay, device, monkeypatch):
    replay, replay_indices = CapturedCall.replay, itertools.count()
    _, _, expected_logits, _ = run_engine(create_session("tent", device), protocol, "eager", 9)

    def replay_with_wrong_input(call, images, key):
        return replay(call, images + 0.01 * (next(replay_indices) >= first_wrong_replay), key)

    monkeypatch.setattr(CapturedCall, "replay", replay_with_wrong_input)
    session = create_session("tent", device)
    engine, (message,), logits, _ = run_engine(session, protocol, "graph", 9)
    assert engine == Engine() and "differs from an eager run" in message
    assert session.source.replicas == []
    assert torch.equal(logits, expected_logits)


@pytest.mark.parametrize(("graph_capacity", "expected_engine"), [(0, Engine()), (2, Engine("graph", 2))])
def test_out_of_memory_reduces_the_replicas(graph_capacity, expected_engine, monkeypatch):
    capture_indices = itertools.count()

    def capture_within_capacity(stream, function):
        if next(capture_indices) >= graph_capacity:
            raise torch.OutOfMemoryError("CUDA out of memory")
        with EmulatedGraph() as graph:
            return graph, function()

    monkeypatch.setattr(EmulatedStream, "capture", capture_within_capacity)
    engine, _, logits, _ = run_engine(create_session("tica"), "episodic", "graph")
    assert engine == expected_engine
    assert torch.equal(logits, run_engine(create_session("tica"), "episodic", "eager")[2])


def test_auto_replays_only_a_workload_that_repays_capture(monkeypatch):
    monkeypatch.setattr(runner, "MIN_REPLAYED_CALLS", 5)
    engines = [run_engine(create_session("bn"), "episodic", "auto", count)[:2] for count in (4, 5)]
    assert engines == [(Engine(), []), (Engine("graph", 3), [])]


def test_replay_may_differ_only_as_much_as_eager_runs_do():
    reference = EagerReference([torch.zeros(4)], lambda: [torch.full((4,), 1e-3)])
    reference.check_replay([torch.full((4,), -1e-3)], lambda: [torch.zeros(4)])
    for wrong_value in (1e-2, torch.nan):
        with pytest.raises(ReplayError):
            reference.check_replay([torch.full((4,), wrong_value)], lambda: [torch.zeros(4)])
    with pytest.raises(ReplayError):
        reference = EagerReference([torch.zeros(4)], lambda: [torch.zeros(4)])
        reference.check_replay([torch.full((4,), 1e-9)], lambda: [torch.zeros(4)])


@parametrize_device
@pytest.mark.parametrize("protocol", ["episodic", "online"])
def test_variation_between_eager_runs_alone_is_not_noise(protocol, device, monkeypatch):
    offsets = itertools.count()
    monkeypatch.setattr(np, "get_offset", lambda: next(offsets), raising=False)  # state outside the method's modules

    class ExternalCounter(Adapter):
        def predict(self, images):
            return self.model(images) + np.get_offset()

    engine, messages, _, _ = run_engine(create_session(ExternalCounter, device), protocol, "graph")
    assert engine == Engine() and "only eager runs vary" in messages[0]


@parametrize_device
def test_tensor_that_verification_cannot_restore_falls_back(device):
    class AveragesInLayerList(Tent):
        def setup(self):
            super().setup()
            self.model.averages = [torch.zeros((), device=device)]

        def loss(self, logits):
            return super().loss(logits + self.model.averages[0].lerp_(logits.detach().mean(), 0.01))

    _, _, expected_logits, _ = run_engine(create_session(AveragesInLayerList, device), "online", "eager")
    engine, messages, logits, _ = run_engine(create_session(AveragesInLayerList, device), "online", "graph")
    assert torch.equal(logits, expected_logits)
    assert engine == Engine() and "lerp_(logits" in messages[0]


def test_captured_timestamps_live_as_long_as_their_graph(monkeypatch):
    references, initialize_timestamp = [], Timestamp.__init__

    def track_timestamp(timestamp, device):
        initialize_timestamp(timestamp, device)
        references.append(weakref.ref(timestamp))

    def capture_and_track(stream, function):
        with monkeypatch.context() as patch, EmulatedGraph() as graph:
            patch.setattr(Timestamp, "__init__", track_timestamp)
            return graph, function()

    monkeypatch.setattr(EmulatedStream, "capture", capture_and_track)
    with GraphSession(create_session("tent")) as session:
        session.reset()
        for key in range(2):
            session.predict_and_adapt(generate_images(), key)
        assert [reference() is not None for reference in references] == [True] * 4
    assert not any(reference() for reference in references)


def test_failed_capture_releases_its_model_copy(monkeypatch):
    def fail_capture(stream, function):
        function()
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(EmulatedStream, "capture", fail_capture)
    session = create_session("tent")
    assert run_engine(session, "episodic", "graph", 2)[0] == Engine()
    assert session.source.replicas == []


@pytest.mark.cuda
def test_cuda_stream_is_reused_only_after_its_release():
    def get_handle(stream):
        with stream.activate():
            return torch.cuda.current_stream().cuda_stream

    first, second = (CudaGraphStream(torch.device("cuda")) for _ in range(2))
    first_handle = get_handle(first)
    del first
    assert get_handle(CudaGraphStream(torch.device("cuda"))) == first_handle != get_handle(second)


def test_counter_in_a_helper_module_falls_back(tmp_path, monkeypatch):
    (tmp_path / "schedule_helper.py").write_text(
        "calls = 0\ndef get_offset():\n    global calls\n    calls += 1\n    return calls // 1000\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    helper = importlib.import_module("schedule_helper")

    class UsesHelper(Tent):
        def loss(self, logits):
            return super().loss(logits + helper.get_offset())

    engine, (message,), _, _ = run_engine(create_session(UsesHelper), "episodic", "graph")
    assert engine == Engine() and "calls" in message
