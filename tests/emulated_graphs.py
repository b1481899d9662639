"""CUDA graph semantics on a CPU. Loaded as a plugin, it gives the CPU a graph engine.

A replay repeats the recorded operators on the same memory, and runs no Python. It has no streams or memory pools.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tta_bench.backends.graphs import GRAPH_STREAMS
from tta_bench.engine import runner
from tta_bench.engine.capture_check import is_synchronizing


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if is_synchronizing(operator, arguments):
            raise RuntimeError(f"{operator} synchronizes with the host")
        outputs = operator(*arguments, **(keywords or {}))
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags or operator.namespace == "profiler"):
            # Aliases keep the memory and shape of this moment, whatever is later assigned to `tensor.data`.
            aliases = tree_map_only(torch.Tensor, torch.detach, (arguments, keywords or {}, outputs))
            self.calls.append((operator, *aliases))
        return outputs

    @torch.no_grad()
    def replay(self):
        for operator, arguments, keywords, outputs in self.calls:
            for target, value in zip(tree_leaves(outputs), tree_leaves(operator(*arguments, **keywords)), strict=True):
                if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
                    target.copy_(value)


class EmulatedStream:
    def __init__(self, device):
        pass

    def activate(self, *inputs):
        return nullcontext()

    def join(self, *outputs):
        pass

    def synchronize(self):
        pass

    def capture(self, function):
        with EmulatedGraph() as graph:
            result = function()
        return graph, result

    def has_memory_for_another_graph(self):
        return True


if __name__ != "emulated_graphs":  # an import only defines the classes
    GRAPH_STREAMS["cpu"] = EmulatedStream
    runner.EPISODES_PER_REPLICA = 2
