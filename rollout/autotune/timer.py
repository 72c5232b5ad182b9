"""Times kernels inside a CUDA graph, as the engine runs them."""

import statistics

from rollout.autotune.search import Trial
from rollout.engine.device.cuda_graph import CudaGraphCache
from rollout.engine.device.stream import DeviceStream

LAUNCH_COUNT = 16  # In one graph, whose own launch would otherwise dominate a small kernel.
REPLAY_COUNT = 5
GRAPH_KEY = "trial"


class GraphTimer:
    """Call it inside `stream.activate`."""

    def __init__(self, stream: DeviceStream) -> None:
        self._stream = stream
        self._graph_cache = CudaGraphCache(stream)

    def __call__(self, trial: Trial) -> float:
        def launch_all() -> None:
            for index in range(LAUNCH_COUNT):
                trial.launch_kernels(index)

        # The first call captures the graph. The second keeps the GPU busy while the rest queue.
        self._graph_cache.run_step(GRAPH_KEY, launch_all)
        self._graph_cache.run_step(GRAPH_KEY, launch_all)
        events = [self._stream.record_event()]
        for _ in range(REPLAY_COUNT):
            self._graph_cache.run_step(GRAPH_KEY, launch_all)
            events.append(self._stream.record_event())
        replay_seconds = list(map(self._stream.get_elapsed_seconds, events, events[1:]))
        self._graph_cache.discard_graph(GRAPH_KEY)
        return statistics.median(replay_seconds) / LAUNCH_COUNT
