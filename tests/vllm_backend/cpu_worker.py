"""The worker of `cpu_platform`."""

from triton.runtime import interpreter
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker

CPUModelRunner._postprocess_triton = lambda _: None  # It would swap in C++ that the wheel lacks.

# Triton 3.6's interpreter fails on an argument that is a bool.
_convert = interpreter._implicit_cvt
interpreter._implicit_cvt = lambda given: _convert(int(given) if type(given) is bool else given)


class Worker(CPUWorker):
    pass
