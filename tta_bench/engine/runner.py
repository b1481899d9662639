"""Selection of the engine for one cell, and the fallback from graph replay to eager execution."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tta_bench.backends.graphs import GRAPH_STREAMS
from tta_bench.backends.memory import PeakMemoryMeter
from tta_bench.core.errors import InputError, NotApplicable
from tta_bench.core.protocols import ProtocolSpec
from tta_bench.engine.capture_check import probe_warm_up, warm_up_session
from tta_bench.engine.captured_call import ReplayError
from tta_bench.engine.graph_session import GraphSession
from tta_bench.engine.protocols import Batch
from tta_bench.engine.session import Session, SessionInterface

# Capture and verification take about as long as 8 eager calls, and 3 more for each further replica.
MIN_REPLAYED_CALLS = 16
EPISODES_PER_REPLICA = 24
MAX_CONCURRENCY = 4


@dataclass(frozen=True)
class Engine:
    """How a cell runs: `eager` or `graph`, and the number of episodes at once."""

    name: str = "eager"
    concurrency: int = 1


@dataclass(frozen=True)
class Workload:
    """All the work of one cell, including any part that an interrupted run has finished."""

    protocol: ProtocolSpec
    batches: Sequence[Batch]
    epochs: range


@dataclass(frozen=True)
class RunSummary:
    """The engine that gave a cell's results, and the method's peak memory in an eager run, beyond the model's own."""

    engine: Engine
    peak_memory_mb: float | None


def run_workload(
    session: Session,
    workload: Workload,
    requested_engine: str,
    consume: Callable[[SessionInterface, Engine], None],
    print_message: Callable[[str], None],
) -> RunSummary:
    """Warm up, then call `consume` with a graph session if that is possible and verifies, or else the eager one.

    Args:
        session: A prepared eager session.
        workload: Decides whether replay repays its start-up, and supplies the images that verify it.
        requested_engine: `auto`, `graph` or `eager`.
        consume: Runs the protocol and stores its results. If it is called again, it must replace them all.
        print_message: Receives the reason for a fallback.
    """
    device, obstacle = session.source.device, None
    uses_graphs = requested_engine == "graph" or (requested_engine == "auto" and _repays_capture(workload))
    if uses_graphs and device.type not in GRAPH_STREAMS:
        uses_graphs, obstacle = False, "graph replay needs a CUDA device" if requested_engine == "graph" else None
    # Before the warm-up: it trims the heap, and the first image would pay for the page faults.
    meter = _start_memory_meter(session)
    # Untimed, so that kernel selection and allocation are not in the first image's cost.
    if uses_graphs:
        obstacle = probe_warm_up(session, workload.batches[0].load_images(device))
    else:
        warm_up_session(session, workload.batches[0].load_images(device))
    if uses_graphs and not obstacle:
        try:
            return _run_with_graphs(session, workload, consume)
        except InputError, NotApplicable, OSError:
            raise
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            obstacle = first_line if isinstance(error, ReplayError) else f"{type(error).__name__}: {first_line}"
        session.source.replicas.clear()  # the eager run may need their memory
        gc.collect()  # the traceback held the graphs' memory
        meter = _start_memory_meter(session)
    if obstacle:
        print_message(f"runs eagerly: {obstacle}")
    consume(session, Engine())
    return RunSummary(Engine(), meter.read_megabytes())


def _repays_capture(workload: Workload) -> bool:
    calls_per_batch = 1 if workload.protocol.is_episodic else max(1, workload.epochs[-1])
    return len(workload.batches) * calls_per_batch >= MIN_REPLAYED_CALLS


def _start_memory_meter(session: Session) -> PeakMemoryMeter:
    session.release_adapter()
    return PeakMemoryMeter(session.source.device)


def _run_with_graphs(
    session: Session, workload: Workload, consume: Callable[[SessionInterface, Engine], None]
) -> RunSummary:
    device, batches = session.source.device, workload.batches
    first_inputs = [(batch.name, batch.load_images(device)) for batch in batches[:2]]
    with GraphSession(session) as graph_session:
        meter = _start_memory_meter(session)
        if workload.protocol.is_episodic:
            graph_session.record_episode(first_inputs[0], workload.epochs)
            peak_memory_mb = meter.read_megabytes()
            max_concurrency = max(1, min(MAX_CONCURRENCY, len(batches) // EPISODES_PER_REPLICA))
            last_input = batches[-1].name, batches[-1].load_images(device)
            graph_session.capture_episodes(max_concurrency, first_inputs, last_input)
        else:
            # Two steps, since the second runs beside the optimizer's state.
            list(session.run_episode(first_inputs[0][1], first_inputs[0][0], range(2, 3)))
            peak_memory_mb = meter.read_megabytes()
        engine = Engine("graph", graph_session.concurrency)
        consume(graph_session, engine)
        graph_session.verify_replay()
    return RunSummary(engine, peak_memory_mb)
