"""Makes CUDA backends."""

import logging

import triton

from seedspec.errors import StartupError
from seedspec_engine.backends.cuda.attention import Attention, FlashAttention, TritonAttention
from seedspec_engine.backends.cuda.backend import CudaBackend
from seedspec_engine.backends.cuda.device import Device, Gpu
from seedspec_engine.backends.cuda.kernels.matmul import operand_dtype
from seedspec_engine.backends.cuda.speculator import CudaSpeculator
from seedspec_engine.backends.interface import Backend, Platform, SpeculatorBackend
from seedspec_engine.models.description import Model
from seedspec_engine.models.speculator import Speculator

logger = logging.getLogger(__name__)


class CudaPlatform(Platform):
    working_bytes = 3 << 29  # the graphs' activations, three arrays of logits, and kernels' code

    def __init__(self, device: Device, attention: Attention) -> None:
        self._device, self._attention = device, attention
        self.family = f"{device.architecture}, Triton {triton.__version__}, {attention.name}"
        self.description = device.name
        if isinstance(attention, FlashAttention):
            self.description += f" with {attention.name}"
        self.page_size = attention.page_size
        self.gpu = device.uuid

    def available_memory(self) -> int:
        return self._device.free_memory()

    def page_bytes(self, model: Model) -> int:
        values = self.page_size * model.architecture.kv_values_per_token
        return values * operand_dtype(model.dtype).itemsize

    def load(self, model: Model, num_pages: int) -> Backend:
        return CudaBackend(model, num_pages, self._attention, self._device)

    def load_speculator(self, speculator: Speculator) -> SpeculatorBackend:
        return CudaSpeculator(speculator, self._device)


def open_device(name: str) -> Device:
    """For --device."""
    if triton.knobs.runtime.interpret:
        if name.startswith("cuda"):
            raise StartupError(f"TRITON_INTERPRET is set, so no kernel would run on {name}")
        from seedspec_engine.backends.cuda.interpreter import Interpreter

        return Interpreter()
    if name == "cpu":
        raise StartupError("the GPU kernels run on a CPU only under TRITON_INTERPRET=1, for tests")
    return Gpu(int(name.partition(":")[2] or 0))


def cuda_platforms(backend: str, device_name: str) -> list[Platform]:
    """For --backend auto, triton or flash: those to try, best first."""
    device = open_device(device_name)
    if backend == "flash":
        return [CudaPlatform(device, FlashAttention())]
    platforms: list[Platform] = [CudaPlatform(device, TritonAttention())]
    if backend == "auto":
        try:
            platforms.insert(0, CudaPlatform(device, FlashAttention()))
        except StartupError as error:
            logger.info("using Triton attention: %s", error)
    return platforms
