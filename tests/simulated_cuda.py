"""A simulated CUDA device, so that the code for a GPU runs in tests on any machine. It needs only torch.

    with simulated_cuda() as gpu:
        project.change(training={"device": "cuda"}).run_stages()
    print(gpu.operators, gpu.waits)

Its tensors say that they are on `cuda:0`, and the CPU computes their values. As on a real card:

- tensors or generators of two devices cannot meet in one operator, and NumPy cannot read a tensor;
- a stream must wait for another before it reads what that one wrote;
- a non-blocking copy to the host holds garbage until the host has waited for it;
- autocast lowers the precision of convolutions and matrix products.

It knows nothing of speed, cuDNN, NCCL, or the allocator's reuse of memory, so it does not miss a `record_stream`.

A CPU build of torch has no CUDA device in its C++ part. So Python is told `cuda`, and C++ is told `meta`.
"""

import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch.optim.optimizer import _foreach_supported_types as types_for_foreach_optimizers
from torch.overrides import TorchFunctionMode
from torch.overrides import _push_mode as push_function_mode
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._python_dispatch import _push_mode as push_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
META = torch.device("meta")
TORCH_FOLDER = str(Path(torch.__file__).parent)

COPIES = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
WITHOUT_A_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
WITHOUT_A_KERNEL |= {aten._unsafe_view, aten._local_scalar_dense}
AUTOCAST_FUNCTIONS = {torch.conv1d, torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d}
AUTOCAST_FUNCTIONS |= {torch.nn.functional.linear, torch.matmul, torch.mm, torch.bmm, torch.Tensor.matmul}


@dataclass
class SimulatedGpu:
    """The card's limit, which a test may change at any time, and its counts of what it was asked to do."""

    largest_tensor: float = float("inf")
    """An operator that makes a tensor of more bytes than this runs out of memory."""
    operators: Counter = field(default_factory=Counter)
    """The operators that were launched, by the name of the calling file. See `launches` for what counts as one."""
    waits: Counter = field(default_factory=Counter)
    """The times that the host waited for the device, by the calling file and line, as in `trainer.py:12`."""

    def reset_counts(self):
        self.operators.clear()
        self.waits.clear()


@contextmanager
def simulated_cuda(largest_tensor=float("inf")):
    """Give torch one CUDA device within the block, in this thread and in those that are started there."""
    gpu = SimulatedGpu(largest_tensor)
    run_thread = threading.Thread.run

    def run_thread_with_the_device(thread):
        push_function_mode(_PythonLevel())
        push_dispatch_mode(_OperatorLevel(gpu))
        run_thread(thread)

    with ExitStack() as stack:
        for owner, replacements in _replacements():
            stack.enter_context(patch.multiple(owner, **replacements))
        for types in (_foreach_utils._foreach_supported_types, types_for_foreach_optimizers):
            types.append(DeviceTensor)
            stack.callback(types.remove, DeviceTensor)
        stack.enter_context(patch.object(threading.Thread, "run", run_thread_with_the_device))
        stack.enter_context(patch.object(_Current, "gpu", gpu))
        stack.enter_context(_PythonLevel())
        stack.enter_context(_OperatorLevel(gpu))
        yield gpu


class DeviceTensor(torch.Tensor):
    """A tensor on the simulated device. Its values are those of the CPU tensor `contents`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = CUDA
    is_cuda = True
    is_meta = False

    def __new__(cls, contents):
        layout = {"strides": contents.stride(), "storage_offset": contents.storage_offset(), "dtype": contents.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, contents.shape, device=META, **layout)
        tensor.contents = contents
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise RuntimeError(f"{operator} got a tensor of the simulated device outside `simulated_cuda`.")

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        pass

    def __repr__(self):
        return f"DeviceTensor({self.contents})"

    def __format__(self, specification):
        return format(self.detach().cpu(), specification)

    def __reduce_ex__(self, protocol):
        """Save it as a CPU tensor, which is what `torch.load(map_location="cpu")` makes of a real one."""
        return self.detach().cpu().__reduce_ex__(protocol)

    # With these two methods, `Module.to` keeps the identity of each parameter, as it does with a real card.
    def __tensor_flatten__(self):
        return ["contents"], None

    @staticmethod
    def __tensor_unflatten__(tensors, context, shape, strides):
        return DeviceTensor(tensors["contents"])


class Generator(torch.Generator):
    """A generator of the CPU's numbers, which remembers the device that it was made for."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_cuda = torch.device(device).type == "cuda"
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return CUDA if self.is_cuda else CPU


class Stream:
    """A queue of work. The work is done at once, and the stream only tracks what would be known to be done."""

    device = CUDA

    def __init__(self, device=None, priority=0):
        # For each stream, how many of its operators come before whatever is queued next on this one.
        self.after = Counter()

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.after = self.after | event.after

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self.record_event().synchronize()

    def is_capturing(self):
        return False


class Event:
    """A point in a stream's queue."""

    def __init__(self, enable_timing=False, blocking=False):
        self.after = Counter()

    def record(self, stream=None):
        self.after = Counter((stream or _current.stream).after)

    def wait(self, stream=None):
        (stream or _current.stream).wait_event(self)

    def synchronize(self):
        file, line = _caller()
        with _bookkeeping:
            _current.gpu.waits[f"{file}:{line}"] += 1
            _finished.update(self.after - _finished)
            for download in list(_downloads):
                if download.position <= _finished[download.stream]:
                    download.destination[:] = download.content
                    _downloads.remove(download)


@dataclass(eq=False)
class _Download:
    """The bytes of a non-blocking copy to the host, which arrive once the host has waited for that operator."""

    stream: Stream
    position: int
    destination: np.ndarray
    content: np.ndarray


class _Current(threading.local):
    """The card, and the stream that each thread queues its work on."""

    gpu = None
    stream = Stream()


_current = _Current()
_bookkeeping = threading.RLock()
# For each stream, how many of its operators the host has waited for.
_finished = Counter()
_downloads = []


@contextmanager
def _on_stream(stream):
    before = _current.stream
    _current.stream = stream or before
    try:
        yield
    finally:
        _current.stream = before


def _replacements():
    """Yield each part of torch that asks the driver, with the stand-ins for its attributes."""

    def returning(value):
        return lambda *args, **kwargs: value

    def synchronize(device=None):
        for stream in {_current.stream, _Current.stream, *(download.stream for download in _downloads)}:
            stream.synchronize()

    card = SimpleNamespace(name="Simulated GPU", major=9, minor=0, total_memory=2**34, multi_processor_count=1)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": card.name,
        "get_device_capability": (card.major, card.minor),
        "get_device_properties": card,
        "mem_get_info": (card.total_memory, card.total_memory),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "max_memory_allocated": 0,
        "device": nullcontext(),
    }
    ignored = ["_lazy_init", "init", "set_device", "empty_cache", "reset_peak_memory_stats"]
    answers |= dict.fromkeys([*ignored, "manual_seed", "manual_seed_all"])
    streams = {"current_stream": lambda device=None: _current.stream, "synchronize": synchronize}
    yield torch.cuda, {name: returning(answer) for name, answer in answers.items()} | streams
    yield torch.cuda, {"Stream": Stream, "Event": Event, "stream": _on_stream}

    answers = {"is_available": True, "current_accelerator": CUDA, "current_device_index": 0, "set_device_index": None}
    yield torch.accelerator, {name: returning(answer) for name, answer in answers.items()} | streams
    yield torch, {"Generator": Generator}
    yield torch.Tensor, {"pin_memory": lambda tensor: tensor.clone()}
    yield _foreach_utils, {"_get_foreach_kernels_supported_devices": returning(["cuda", "meta"])}


class _PythonLevel(TorchFunctionMode):
    """The part that sees calls of torch's Python functions, before their arguments reach C++."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs)
        if function is torch.Tensor.cuda:
            return args[0].to(META, non_blocking=kwargs.get("non_blocking", False))
        if function is torch.Tensor.to:
            args = tuple(map(_meta_for_cuda, args))
        if "device" in kwargs:
            kwargs["device"] = _meta_for_cuda(kwargs["device"])
        kwargs.pop("pin_memory", None)

        # C++ would drop Python's data on their way to `meta`, so they become tensors on the CPU first.
        if function is torch.Tensor.new_tensor and isinstance(args[0], DeviceTensor):
            function, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": META} | kwargs
        if function in (torch.tensor, torch.as_tensor, torch.asarray) and kwargs.get("device") == META:
            is_tensor = isinstance(args[0], torch.Tensor)
            return function(*args, **kwargs | {"device": None if is_tensor else CPU}).to(META)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], DeviceTensor):
            tensor, index, *values = args
            args = (tensor, _with_tensors_for_lists(index), *values)

        if function in AUTOCAST_FUNCTIONS and torch.is_autocast_enabled("cuda"):
            args = tree_map_only(DeviceTensor, lambda tensor: tensor.to(torch.get_autocast_dtype("cuda")), args)

        result = function(*args, **kwargs)
        generator = kwargs.get("generator")
        if generator is not None and generator.device != result.device:
            raise RuntimeError(f"Expected a '{result.device.type}' device type for generator")
        return result


def _meta_for_cuda(argument):
    is_cuda = isinstance(argument, str | torch.device) and torch.device(argument).type == "cuda"
    return META if is_cuda else argument


def _with_tensors_for_lists(index):
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(torch.as_tensor(part) if isinstance(part, list | np.ndarray) else part for part in parts)


class _OperatorLevel(TorchDispatchMode):
    """The part that sees each operator, also those of the backward pass, and runs it on the CPU."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_device = [tensor for tensor in tensors if isinstance(tensor, DeviceTensor)]
        if not on_device and kwargs.get("device") != META:
            return operator(*args, **kwargs)
        if operator is aten._has_compatible_shallow_copy_type.default:
            return False
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
            # Such an operator is made of others, and arrives whole only in inference mode.
            push_dispatch_mode(self)
            try:
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)

        _check_devices(operator, args, tensors)
        plain_args, plain_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.contents, (args, kwargs))
        if "device" in kwargs:
            plain_kwargs["device"] = CPU
        result = operator(*plain_args, **plain_kwargs)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        is_download = kwargs.get("device") == CPU or (operator is aten.copy_.default and not args[0].is_cuda)

        if not operator.is_view:
            if not is_download and any(output.nbytes > self.gpu.largest_tensor for output in outputs):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            self.gpu.operators[_caller()[0]] += launches(operator, plain_args)
            written = outputs or tree_leaves(plain_args[0])
            _queue([tensor.contents for tensor in on_device], [] if is_download else written)
            if _makes_the_host_wait(operator, args, kwargs, is_download):
                _current.stream.synchronize()
            elif is_download and operator.overloadpacket in COPIES:
                _hold_back(result)
        if is_download:
            return result

        # An operator that works in place returns the very tensor that it was given.
        given = {id(tensor.contents): tensor for tensor in on_device} if operator._schema.is_mutable else {}
        if torch.Tag.inplace_view in operator.tags:
            return return_and_correct_aliasing(operator, args, kwargs, args[0])
        with torch.inference_mode(args[0].is_inference()) if operator.is_view else nullcontext():
            return tree_map_only(
                torch.Tensor, lambda plain: given[id(plain)] if id(plain) in given else DeviceTensor(plain), result
            )


def _check_devices(operator, args, tensors):
    """Refuse tensors of both devices, except where CUDA takes them: in copies, as indices and as single numbers."""
    if operator.overloadpacket in COPIES:
        return
    if operator.overloadpacket in INDEXING and args[0].is_cuda:
        tensors = [argument for argument in args if isinstance(argument, torch.Tensor)]
    on_host = [tensor for tensor in tensors if not tensor.is_cuda]
    writes_to_host = operator._schema.is_mutable and any(tensor is args[0] for tensor in on_host)
    if writes_to_host or any(tensor.ndim for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} found cuda:0 and cpu")


def _makes_the_host_wait(operator, args, kwargs, is_download):
    if operator is aten.copy_.default:
        is_non_blocking = args[2:] == (True,)
        return args[0].is_cuda != args[1].is_cuda and not is_non_blocking
    if operator is aten._to_copy.default:
        return (is_download or not args[0].is_cuda) and not kwargs.get("non_blocking")
    if operator.overloadpacket in INDEXING:
        # A mask must be counted, and an index on the host must be uploaded.
        return any(index.dtype == torch.bool or not index.is_cuda for index in args[1] if index is not None)
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))


def _queue(read, written):
    """Add an operator to the current stream, after checking that what it reads is known to have been written."""
    stream = _current.stream
    with _bookkeeping:
        for tensor in read:
            writer, position = getattr(tensor.untyped_storage(), "last_written", (stream, 0))
            if position > max(stream.after[writer], _finished[writer]):
                raise RuntimeError("A stream reads a tensor without waiting for the stream that wrote it.")
        stream.after[stream] += 1
        for tensor in written:
            if isinstance(tensor, torch.Tensor):
                tensor.untyped_storage().last_written = (stream, stream.after[stream])


def _hold_back(copy):
    """Replace the bytes of a copy on the host by ones, which as floats are NaN, until the host waits for it."""
    destination = torch.empty(0, dtype=torch.uint8).set_(copy.untyped_storage()).numpy()
    stream = _current.stream
    with _bookkeeping:
        _downloads.append(_Download(stream, stream.after[stream], destination, destination.copy()))
        destination[:] = 255


def launches(operator, args):
    """Return how many launches an operator counts as. That is one, unless CUDA loops over its tensors or matrices."""
    name = operator.overloadpacket.__name__
    if operator.overloadpacket in WITHOUT_A_KERNEL or torch.Tag.inplace_view in operator.tags:
        return 0
    if name.startswith("_foreach_"):
        return 1 if _takes_fast_path(args) else len(args[0])
    if name in ("cat", "stack"):
        is_one_kernel = all(tensor.dtype == args[0][0].dtype and tensor.is_contiguous() for tensor in args[0])
        return 1 if is_one_kernel else len(args[0])
    if name == "linalg_qr":
        return args[0].shape[:-2].numel()
    return 1


def _takes_fast_path(args):
    """Return whether a foreach operator's tensors have one type, are dense, and are laid out alike across lists."""
    lists = [argument for argument in args if isinstance(argument, list) and isinstance(argument[0], torch.Tensor)]
    if len({tensor.dtype for tensors in lists for tensor in tensors}) > 1:
        return False
    for tensors in zip(*lists):
        layouts = {tuple(axis for axis in zip(tensor.shape, tensor.stride()) if axis[0] > 1) for tensor in tensors}
        by_stride = sorted(range(tensors[0].ndim), key=tensors[0].stride, reverse=True)
        if len(layouts) > 1 or not tensors[0].permute(by_stride).is_contiguous():
            return False
    return True


def _caller():
    """Return the file's name and the line of the innermost caller that is neither torch nor this module."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((TORCH_FOLDER, __file__)):
        frame = frame.f_back
    return frame.f_code.co_filename.rpartition("/")[2], frame.f_lineno
