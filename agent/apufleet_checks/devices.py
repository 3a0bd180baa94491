"""The devices that checks run on. Every call into `torch.cuda` is in this module.

ROCm builds of torch use the same `torch.cuda` API as CUDA builds.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from apufleet_checks.cases import Skip, Untestable
from apufleet_checks.judging.blame import not_under_test

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# ROCm's libraries, and the CUDA names by which torch knows them.
BLAS_LIBRARIES = {"rocblas": "cublas", "hipblaslt": "cublaslt"}

Tensors = dict[str, torch.Tensor]
# Before a capture, so that the libraries have chosen and loaded their kernels.
_WARMUP_CALLS = 3

# Older and CUDA builds lack some of these.
_PROPERTIES = (
    "name",
    "gcnArchName",
    "major",
    "minor",
    "multi_processor_count",
    "warp_size",
    "total_memory",
    "L2_cache_size",
    "is_integrated",
    "pci_domain_id",
    "pci_bus_id",
    "pci_device_id",
)


@dataclass(frozen=True)
class Device:
    # As results show it: "cpu" or "gpu:N".
    name: str
    place: torch.device

    @property
    def is_gpu(self) -> bool:
        return self.place.type == "cuda"

    @property
    def architecture(self) -> str:
        """Such as "gfx1151" on ROCm, and otherwise empty."""
        if not self.is_gpu or not torch.version.hip:
            return ""
        return self.properties().get("gcnArchName", "").partition(":")[0]

    @property
    def pci_slot(self) -> str:
        """Its PCI address up to the function, such as "0000:c5:00.", if torch tells."""
        found = self.properties()
        ids = [found.get(f"pci_{part}_id") for part in ("domain", "bus", "device")]
        numbers = [int(each) for each in ids if each is not None]
        return "{:04x}:{:02x}:{:02x}.".format(*numbers) if len(numbers) == len(ids) else ""

    @property
    def has_tf32(self) -> bool:
        """By torch's own word: gfx1151's capability of 11.5 would pass any NVIDIA test."""
        supported = getattr(torch.cuda, "is_tf32_supported", None)
        return self.is_gpu and supported is not None and bool(supported())

    def select(self) -> None:
        if self.is_gpu:
            torch.cuda.set_device(self.place)

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.place)

    def release_memory(self) -> None:
        """Hand cached blocks back, so that a sweep holds only what its current case needs."""
        if self.is_gpu:
            torch.cuda.empty_cache()

    def reserved_memory(self) -> int:
        """Bytes that torch's allocator holds, in use or cached."""
        return torch.cuda.memory_reserved(self.place) if self.is_gpu else 0

    def reset_peak_memory(self) -> None:
        if self.is_gpu:
            torch.cuda.reset_peak_memory_stats(self.place)

    def peak_memory(self) -> int:
        """The most bytes that were allocated on a GPU since the last reset."""
        return torch.cuda.max_memory_allocated(self.place) if self.is_gpu else 0

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy in host memory that a GPU can reach by itself."""
        return tensor.pin_memory() if self.is_gpu else tensor.clone()

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """Always a real copy, on the CPU device too."""
        return tensor.to(self.place, copy=True)

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", copy=True)

    def still_works(self) -> bool:
        """After some errors, every later call in the process fails too."""
        try:
            return bool((torch.ones(2, device=self.place) + 1).tolist() == [2, 2])
        except Exception:
            return False

    def properties(self) -> dict[str, str]:
        if not self.is_gpu:
            return {"name": _cpu_name(), "capability": torch.backends.cpu.get_cpu_capability()}
        properties = torch.cuda.get_device_properties(self.place)
        found = {key: getattr(properties, key) for key in _PROPERTIES if hasattr(properties, key)}
        found["free_memory"] = torch.cuda.mem_get_info(self.place)[0]
        found["preferred_blas"] = str(torch.backends.cuda.preferred_blas_library()).split(".")[-1]
        return {key: str(value) for key, value in found.items()}


CPU = Device("cpu", torch.device("cpu"))


def open_devices(name: str) -> list[Device]:
    """The devices behind "cpu", "gpu" or "gpu:N". A missing GPU never becomes the CPU."""
    if name == "cpu":
        return [CPU]
    if not torch.cuda.is_available():
        raise Untestable(f"{_why_no_gpu()}. To test the CPU instead, ask for --device cpu")
    count = torch.cuda.device_count()
    gpus = [Device(f"gpu:{index}", torch.device("cuda", index)) for index in range(count)]
    chosen = [gpu for gpu in gpus if name in ("gpu", gpu.name)]
    if not chosen:
        raise Untestable(f"there is no {name}: torch sees {', '.join(gpu.name for gpu in gpus)}")
    return chosen


def compiled_architectures() -> list[str]:
    """Unlike torch.cuda.get_arch_list(), this does not start the GPU runtime."""
    flags = getattr(torch._C, "_cuda_getArchFlags", None)
    return (flags() or "").split() if flags else []


def seed_all(seed: int, device: Device | None) -> None:
    torch.default_generator.manual_seed(seed)
    if device and device.is_gpu:
        torch.cuda.manual_seed(seed)


@contextmanager
def cpu_threads(count: int | None) -> Iterator[None]:
    if count is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def blas_library(device: Device, name: str) -> Iterator[str]:
    """Send products to one of BLAS_LIBRARIES, or leave the "default". Gives the one in use.

    Torch reads its preference at each product, so this needs no new process.
    """
    if not (device.is_gpu and torch.version.hip):
        if name != "default":
            raise Skip(f"{name} needs an AMD GPU and a ROCm build of torch")
        yield ""
        return
    prefer = torch.backends.cuda.preferred_blas_library
    before = prefer()
    try:
        if name != "default":
            try:
                prefer(BLAS_LIBRARIES[name])
            except RuntimeError as error:
                raise Skip(f"torch declines {name}: {error}") from None
        # On a chip that hipBLASLt does not support, torch goes back to rocBLAS with a warning.
        chosen = str(prefer()).split(".")[-1].lower()
        in_use = next((ours for ours, its in BLAS_LIBRARIES.items() if its == chosen), chosen)
        if name not in ("default", in_use):
            raise Skip(f"torch declines {name} on this GPU, and would use {in_use}")
        yield in_use
    finally:
        prefer(before)


@contextmanager
def without_miopen() -> Iterator[None]:
    """Use torch's own kernels. On a CUDA build, the same switch turns cuDNN off."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def graphed(function: Callable[..., Tensors], samples: Tensors) -> Callable[..., Tensors]:
    """Capture a call on a GPU with these arguments. The result replays it on others."""
    # One stream for both, or hipBLASLt makes a handle during the capture, which hangs or exits.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(_WARMUP_CALLS):
            function(**samples)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        results = function(**samples)

    def replay(**arguments: torch.Tensor) -> Tensors:
        for name, argument in arguments.items():
            samples[name].copy_(argument)
        graph.replay()
        # The graph must outlive its work.
        torch.cuda.synchronize()
        return {name: result.clone() for name, result in results.items()}

    return replay


@contextmanager
def fp32_precision(tf32: bool) -> Iterator[None]:
    """Make fp32 mean IEEE fp32, or TF32, and keep the partial sums of half products in fp32."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    settings: list[tuple[object, str, object]]
    try:
        # Reading these raises once anyone has used the newer API, and the two must not be mixed.
        matmul.allow_tf32, cudnn.allow_tf32  # noqa: B018
        settings = [(matmul, "allow_tf32", tf32), (cudnn, "allow_tf32", tf32)]
    except (RuntimeError, AttributeError):
        owners = (matmul, getattr(cudnn, "conv"), getattr(cudnn, "rnn"))  # noqa: B009
        settings = [(owner, "fp32_precision", "tf32" if tf32 else "ieee") for owner in owners]
    for half in ("fp16", "bf16"):
        settings.append((matmul, f"allow_{half}_reduced_precision_reduction", False))
    with ExitStack() as stack:
        with not_under_test("setting torch's precision"):
            for owner, name, value in settings:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        yield


def _why_no_gpu() -> str:
    version = f"torch {torch.__version__}"
    if torch.version.hip:
        return (
            f"{version} is a ROCm build but sees no GPU: check access to /dev/kfd and "
            "/dev/dri/renderD*, and HIP_VISIBLE_DEVICES"
        )
    if torch.version.cuda:
        return f"{version} is a CUDA build and sees no NVIDIA GPU; an AMD GPU needs a ROCm build"
    return f"{version} is a CPU-only build; an AMD GPU needs a ROCm build"


def _cpu_name() -> str:
    try:
        with open("/proc/cpuinfo", errors="replace") as lines:
            return next(line for line in lines if "model name" in line).partition(":")[2].strip()
    except (OSError, StopIteration):
        return "CPU"
