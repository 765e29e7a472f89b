"""Times what a call adds to a model, by the method of docs/benchmark.md."""

import functools
import math
import statistics
import time
from collections.abc import Callable

import torch
from workload import Workload

GRAPH_US, REPLAYS, REST_SECONDS = 3000, 7, 0.02
SPIN_CYCLES = 4_000_000  # At least 2 ms.
HIDDEN_SIZE = 4096


def layers_for(work: Workload) -> int:
    return min(max(math.ceil(400e6 / work.cost[0]), 2), 32)


@functools.cache
def _rest_of_layer() -> Callable[[], None]:
    """Two products that stream 168 MB of weights through L2, and a small ordinary kernel."""
    row, *weights = (
        torch.randn(rows, HIDDEN_SIZE, dtype=torch.bfloat16, device="cuda")
        for rows in (1, HIDDEN_SIZE, 4 * HIDDEN_SIZE)
    )
    results, counter = [row @ matrix.T for matrix in weights], torch.zeros(32, device="cuda")

    def run() -> None:
        for matrix, result in zip(weights, results, strict=True):
            torch.mm(row, matrix.T, out=result)
        counter.add_(1)

    run()
    return run


def _capture(call: Callable[[int], object], count: int) -> torch.cuda.CUDAGraph:
    rest, graph = _rest_of_layer(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(count):
            call(index)
            rest()
    graph.replay()  # The first replay also uploads it.
    return graph


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(SPIN_CYCLES)  # Hides the latency of the launch.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def _median_us(*graphs: torch.cuda.CUDAGraph) -> list[float]:
    """The graphs take turns, so that a change in the card's state reaches them alike."""
    torch.cuda.synchronize()
    times: list[list[float]] = [[] for _ in graphs]
    for _ in range(REPLAYS):
        for graph, own in zip(graphs, times, strict=True):
            time.sleep(REST_SECONDS)
            own.append(_replay_us(graph))
    return [statistics.median(own) for own in times]


def in_model_us(run: Callable[[int], torch.Tensor], layers: int) -> tuple[float, torch.Tensor]:
    """The microseconds that a call adds, and the first layer's output in the timed graph."""
    outputs = {}  # Held, so that a library that allocates them gives each layer its own.

    def call(index: int) -> None:
        outputs[index % layers] = run(index % layers)

    graph = _capture(call, layers)
    count = layers * math.ceil(GRAPH_US / _replay_us(graph))
    if count > layers:
        graph = _capture(call, count)
    with_calls, without = _median_us(graph, _capture(lambda _: None, count))
    return (with_calls - without) / count, outputs[0]
