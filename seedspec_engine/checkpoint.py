"""Tensors from safetensors files, read one at a time and hashed on other threads meanwhile."""

import hashlib
import math
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from seedspec.errors import StartupError
from seedspec.model.files import ModelFiles
from seedspec.model.fingerprint import digest
from seedspec_engine import host

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_BACKLOG_SHARE = 0.05  # of the weights: how much may stay in memory only to be hashed


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class _Stored:
    path: Path
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    """A model's tensors. Their files are downloaded and opened when they are first needed."""

    def __init__(self, files: ModelFiles) -> None:
        self.name, self._files = files.name, files
        self._hashes: dict[str, Future[str]] = {}
        self._backlog: dict[Future[str], int] = {}  # unfinished hashes, and their bytes
        self._hashers = ThreadPoolExecutor(host.default_threads(), thread_name_prefix="hash")

    @cached_property
    def _stored(self) -> dict[str, _Stored]:
        stored = {}
        for path in self._files.weight_files():
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118 - it is not a mapping
                        view = file.get_slice(name)
                        stored[name] = _Stored(path, view.get_dtype(), (*view.get_shape(),))
            except (SafetensorError, OSError) as error:
                raise self._files.unreadable(path.name, error) from error
        return stored

    @cached_property
    def dtype(self) -> torch.dtype:
        """The narrowest type that holds every matrix exactly, so that none is rounded."""
        matrices = [name for name, stored in self._stored.items() if len(stored.shape) == 2]
        if not matrices:
            raise StartupError(f"model {self.name!r} has no weight matrices")
        return reduce(torch.promote_types, map(self._dtype_of, matrices))

    @cached_property
    def _largest_backlog(self) -> float:
        num_weights = sum(math.prod(stored.shape) for stored in self._stored.values())
        return _BACKLOG_SHARE * num_weights * self.dtype.itemsize

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """Returns a vector in fp32, a matrix in `self.dtype`, or a stack of matrices as stored.

        The file is mapped afresh for each tensor, so its pages leave resident memory when the
        tensor is dropped.
        """
        if name not in self._stored:
            raise StartupError(f"model {self.name!r} lacks the tensor {name}")
        stored = self._stored[name]
        if stored.shape != shape:
            raise StartupError(
                f"tensor {name} of model {self.name!r} has the shape {list(stored.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        self._dtype_of(name)
        with safe_open(stored.path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if name not in self._hashes:
            self._hashes[name] = self._hash(tensor)
        return tensor.to({1: torch.float32, 2: self.dtype}.get(len(shape), tensor.dtype))

    def unread(self) -> list[str]:
        """Returns the names of the tensors that have not been read."""
        return [name for name in self._stored if name not in self._hashes]

    def digest(self) -> str:
        """Returns a digest of the tensors read so far, however they are spread over files."""
        stored = self._stored
        return digest(
            {
                name: [stored[name].dtype, stored[name].shape, content.result()]
                for name, content in self._hashes.items()
            }
        )

    def _hash(self, tensor: torch.Tensor) -> Future[str]:
        """Starts to hash the tensor, once the hashers have caught up far enough."""
        while sum(self._backlog.values()) > self._largest_backlog:
            for finished in wait(self._backlog, return_when=FIRST_COMPLETED).done:
                del self._backlog[finished]
        data = tensor.view(torch.uint8).numpy().data
        content = self._hashers.submit(lambda: hashlib.sha256(data).hexdigest())
        self._backlog[content] = data.nbytes
        return content

    def _dtype_of(self, name: str) -> torch.dtype:
        dtype = self._stored[name].dtype
        if dtype not in _DTYPES:
            raise StartupError(
                f"tensor {name} of model {self.name!r} is {dtype}; "
                f"seedspec runs {', '.join(_DTYPES)} weights"
            )
        return _DTYPES[dtype]
