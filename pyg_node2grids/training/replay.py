"""The replay of a function as a CUDA graph, once the graph is seen to give the same result."""

import functools
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from .. import devices

GRAPH = 'The CUDA graph of a step'
TOLERANCE = 0.02  # Atomic sums may differ from run to run.


class Replay:
    """A function whose first call is eager, and whose second is captured as a graph and checked.

    Later calls replay the graph. `function` takes tensors of fixed shape. It draws only from
    `generator`, and changes only the tensors that `state` returns, in place.
    """

    def __init__(
        self,
        function: Callable[..., None],
        state: Callable[[], list[Tensor]],
        generator: torch.Generator,
    ) -> None:
        self.function = function
        self.state = state
        self.generator = generator
        self.is_warm = False
        self.replay: Callable[[], None] | None = None
        self.inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> None:
        device = inputs[0].device
        if self.replay is not None:
            for static, new in zip(self.inputs, inputs, strict=True):
                static.copy_(new)
            try:
                self.replay()
            except Exception as error:  # A graph that fails to launch has changed nothing.
                self.replay = None
                devices.give_up(GRAPH, device, error)
                self.function(*inputs)
        elif self.is_warm and devices.may_try(GRAPH, device):
            self._capture(inputs)
        else:  # This compiles the kernels, and lets the optimiser make its state.
            self.function(*inputs)
            self.is_warm = True

    def _capture(self, inputs: tuple[Tensor, ...]) -> None:
        """Captures the graph, and keeps it if it agrees with an eager call.

        Either way, the state that is left is that of one eager call.
        """
        self.inputs = [t.clone() for t in inputs]
        before = self._snapshot()
        self.function(*self.inputs)
        expected = self._snapshot()
        try:
            self.replay = capture(lambda: self.function(*self.inputs), self.generator)
            self._restore(before)
            self.replay()
            start = _joined(before[0])
            change = _joined(self.state()) - start
            eager_change = _joined(expected[0]) - start
            if eager_change.isfinite().all():  # The loop reports a loss that has diverged.
                devices.check_agreement('Its result', change, eager_change, TOLERANCE)
        except Exception as error:  # Drivers raise many kinds.
            self.replay = None
            devices.give_up(GRAPH, inputs[0].device, error)
        self._restore(expected)
        if self.replay is None:
            self.inputs = []
            torch.cuda.empty_cache()  # This hands back the graph's memory pool.

    def _snapshot(self) -> tuple[list[Tensor], Tensor]:
        """Returns copies of the state's tensors, and the state of the generator."""
        return [t.clone() for t in self.state()], self.generator.get_state()

    def _restore(self, snapshot: tuple[list[Tensor], Tensor]) -> None:
        for tensor, value in zip(self.state(), snapshot[0], strict=True):
            tensor.copy_(value)
        self.generator.set_state(snapshot[1])


def _joined(tensors: list[Tensor]) -> Tensor:
    """Returns the tensors as one vector, without those that are scalars.

    The scalars are counters and sums, whose large changes would hide those of the weights.
    """
    return torch.cat([t.flatten().float() for t in tensors if t.dim() > 0])


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the one stream of all captures, as libraries keep a workspace for each stream."""
    return torch.cuda.Stream(device)


def capture(work: Callable[[], None], generator: torch.Generator) -> Callable[[], None]:
    """Records `work` as a CUDA graph, and returns its replay. `work` may also run meanwhile."""
    current = torch.cuda.current_stream()
    stream = _side_stream(current.device)

    def record(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < '2.14.0.dev0':  # Later versions find the generator themselves.
            graph.register_generator_state(generator)
        try:
            # Other threads go on pinning memory and watching NCCL.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode='thread_local'):
                work()
        except Exception:
            with suppress(Exception):
                graph.reset()  # The error's traceback would keep the graph, and so its memory.
            raise
        return graph

    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        work()  # Libraries set up each stream on its first use, which a capture forbids.
    current.wait_stream(stream)
    try:
        return record(work).replay
    except Exception:
        # A capture that fails may leave its stream current, and the generators unusable until
        # another has ended well.
        torch.cuda.set_stream(current)
        with suppress(Exception):
            record(lambda: torch.zeros(1, device=generator.device))
        raise
