"""Keep TF32 rounding out of FP32 results on a GPU, without changing the caller's torch settings."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_CUDNN: Any = torch.backends.cudnn
_BACKENDS = (torch.backends.cuda.matmul, _CUDNN.conv, _CUDNN.rnn)


def _set_precisions(precisions: list[str]) -> None:
    """Set `fp32_precision` of each of `_BACKENDS`, and the older `allow_tf32` flags: torch raises if they disagree."""
    torch.backends.cuda.matmul.allow_tf32 = precisions[0] == "tf32"
    _CUDNN.allow_tf32 = precisions[1] == "tf32"
    for backend, precision in zip(_BACKENDS, precisions, strict=True):
        backend.fp32_precision = precision


class _PrecisionGuard:
    """The settings are process-wide, so the first thread to enter saves them and the last to leave restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._saved_precisions: list[str] = []

    @contextmanager
    def use_ieee_precision(self) -> Iterator[None]:
        with self._lock:
            if not self._user_count:
                self._saved_precisions = [backend.fp32_precision for backend in _BACKENDS]
                _set_precisions(["ieee"] * len(_BACKENDS))
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    _set_precisions(self._saved_precisions)


_GUARD = _PrecisionGuard()
_NULL_CONTEXT = nullcontext()


def disable_tf32(condition: bool = True) -> AbstractContextManager[None]:
    """Return a context in which CUDA products and convolutions use IEEE float32, if `condition` holds."""
    return _GUARD.use_ieee_precision() if condition else _NULL_CONTEXT
