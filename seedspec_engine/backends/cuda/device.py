"""All that the backend asks of CUDA, apart from kernels. Nothing else in it names `torch.cuda`."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from seedspec.errors import StartupError, one_line

Result = TypeVar("Result")
Program: TypeAlias = Callable[[], Result]

# The graphs' activations, attention's splits, penalty counts, logits, and the kernels' code.
WORKING_BYTES = 9 << 28


def held_share() -> float:
    """Returns the share of its card that this process holds, with its room to work in."""
    for index in range(torch.cuda.device_count()):
        if held := torch.cuda.memory_reserved(index):
            total: int = torch.cuda.get_device_properties(index).total_memory
            return (held + WORKING_BYTES) / total
    return 0.0


class Device(ABC):
    """A GPU, or its stand-in. Work is queued in order, and only `wait` and a mark wait for it."""

    location: torch.device
    name: str
    architecture: str
    uuid = ""
    total_memory = 0  # bytes

    @contextmanager
    def current(self) -> Iterator[None]:
        """Kernels may be launched within it, on any thread.

        A lost CUDA context raises torch.AcceleratorError, even if Triton was first to notice.
        """
        with self._selected():
            try:
                yield
            except RuntimeError:
                self.wait()  # every call fails once the context is lost, and this one is PyTorch's
                raise

    @abstractmethod
    def _selected(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Tensor: ...

    @abstractmethod
    def download(self, tensor: Tensor) -> Tensor:
        """Starts to copy a tensor to the host. The copy may be read after `wait`."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for the work queued so far, and for none queued later."""

    @abstractmethod
    def new_graph_pool(self) -> Any: ...

    @abstractmethod
    def capture(self, programs: Sequence[Program[Result]], pool: Any) -> list[Program[Result]]:
        """Returns programs that replay these, which come largest first. They read the same tensors
        again. A pool's programs share their memory: a result lasts until the next replay of any.
        """


class Gpu(Device):
    def __init__(self, index: int) -> None:
        if not torch.cuda.is_available():
            cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
            raise StartupError(f"cannot use cuda:{index}: PyTorch {torch.__version__} {cause}")
        if index >= (count := torch.cuda.device_count()):
            raise StartupError(f"cannot use cuda:{index}: the last GPU is cuda:{count - 1}")
        properties = torch.cuda.get_device_properties(index)
        self.location = torch.device("cuda", index)
        self.name = f"{properties.name} (cuda:{index})"
        self.architecture = f"sm_{properties.major}{properties.minor}"
        self.uuid = str(properties.uuid)
        self.total_memory = properties.total_memory
        if torch.version.hip or properties.major < 8:
            raise StartupError(f"{self.name} is not an NVIDIA GPU of compute capability 8 or later")

    def _selected(self) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = torch.cuda.device(self.location)
        return scope

    def free_memory(self) -> int:
        gc.collect()  # such as the self-check's backend
        try:
            with self._selected():
                torch.cuda.empty_cache()
                return torch.cuda.mem_get_info()[0]
        except RuntimeError as error:  # it is the first call that needs a context on the card
            raise StartupError(f"cannot use {self.name}: {one_line(error)}") from error

    def upload(self, array: NDArray[Any]) -> Tensor:
        # A copy from pageable memory would wait for the queue.
        return torch.from_numpy(array).pin_memory().to(self.location, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return pinned.copy_(tensor, non_blocking=True)

    def wait(self) -> None:
        torch.cuda.current_stream(self.location).synchronize()

    def mark(self) -> Callable[[], None]:
        event: torch.cuda.Event = torch.cuda.current_stream(self.location).record_event()
        return event.synchronize

    def new_graph_pool(self) -> Any:
        # PyTorch reuses a block only on the stream that it was first used on.
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.location)

    def capture(self, programs: Sequence[Program[Result]], pool: Any) -> list[Program[Result]]:
        gc.collect()  # an older graph must not be freed in the middle of a capture
        handle, stream = pool

        def capture(program: Program[Result]) -> Program[Result]:
            program()  # compiles and loads its kernels, which a capture may not do
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, handle, stream, capture_error_mode="thread_local"):
                result = program()

            def replay() -> Result:
                graph.replay()
                return result

            return replay

        return list(map(capture, programs))
