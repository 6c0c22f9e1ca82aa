"""Gives each of torch's CPU operators a CUDA kernel, which checks devices, notes waits and calls the CPU's.

For `a + b` on cuda:0, the kernel makes a CPU tensor on the memory of each of `a` and `b`, adds those, and
relabels the sum as being on cuda:0. Nothing is copied.
"""

import torch
from torch import Tensor

from tests.support.simulated_gpu import memory, shim
from tests.support.simulated_gpu.streams import current_stream
from tests.support.simulated_gpu.waiting import note_wait

CPU = torch.device("cpu")

# These only describe memory, so the CPU's kernel serves a GPU's tensor as it is.
VIEWS = {
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_",
    "is_set_to",
}
# These have one kernel for all devices, which knows only real ones.
GENERIC = {"copy_", "convolution", "convolution_backward", "_grouped_mm"}
# On a GPU's tensor, these accept indices that are on the CPU.
INDEXING = {"index", "index_put_", "_index_put_impl_"}
# These return a Python value, or a tensor whose size depends on the values. The host must wait for either.
READS_BACK = {"_local_scalar_dense": "item", "_unique2": "unique"} | {
    name: name
    for name in ("nonzero", "masked_select", "equal", "bincount", "unique_consecutive", "unique_dim")
}

_library = torch.library.Library("aten", "IMPL")


def on_host(tensor):
    """A CPU tensor on the same memory."""
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    shim.library.view_on_host(view._cdata, tensor._cdata)
    return view


def on_gpu(tensor):
    """A tensor on cuda:0, on the same memory."""
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    memory.claim(view, tensor)
    return view


def _waits_of(name, args):
    """The kinds of wait that a real GPU would have in this call."""
    if name in READS_BACK:
        yield READS_BACK[name]
    elif name == "repeat_interleave":
        yield name
    elif name == "copy_" and args[0].is_cuda != args[1].is_cuda:
        target, source, non_blocking = (*args, False)[:3]
        # Even a non-blocking copy can hold the host up, unless the host's side of it is pinned.
        if not (non_blocking and (source if target.is_cuda else target).is_pinned()):
            yield "to device" if target.is_cuda else "to host"
    elif name in INDEXING:
        indices = [index for index in args[1] if index is not None]
        # `x[mask] = 0` becomes masked_fill_, which needs no count of the mask.
        fills = name != "index" and len(indices) == 1 and not args[2].is_cuda and args[2].numel() == 1
        for index in indices:
            if not index.is_cuda:
                yield "cpu index"
            elif index.dtype == torch.bool and not fills:
                yield "mask"


def run_on_host(function, name, args, options):
    """Calls `function` on the CPU with the GPU's tensors, and returns its results as the GPU's."""
    originals = {}

    def lower(value, may_be_on_cpu=name == "copy_"):
        if isinstance(value, Tensor):
            if value.is_cuda:
                view = on_host(value)
                originals[id(view)] = view, value
                return view
            if value.ndim and not may_be_on_cpu:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu"
                )
            originals[id(value)] = value, value
        elif isinstance(value, list | tuple):
            return [lower(each, name in INDEXING) for each in value]
        elif isinstance(value, torch.device):
            if value.index:
                raise NotImplementedError(
                    f"The simulated GPU holds tensors only on cuda:0, and not on {value}"
                )
            return CPU
        return value

    def lift(value):
        if type(value) in (list, tuple):
            return type(value)(map(lift, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) not in originals:
            return on_gpu(value)
        # The operator wrote to one of its arguments, and may have resized it.
        original = originals[id(value)][1]
        if value.shape != original.shape or value.data_ptr() != original.data_ptr():
            memory.claim(original, value)
        return original

    try:
        return lift(function(*map(lower, args), **{key: lower(value) for key, value in options.items()}))
    finally:
        # `lower` and `lift` refer to themselves, so they would keep the arguments until the next garbage collection.
        originals.clear()


def _kernel(operator, name):
    if name in VIEWS:
        return lambda *args, **options: operator._op_dk(torch._C.DispatchKey.CPU, *args, **options)
    tensor_places = [
        place for place, each in enumerate(operator._schema.arguments) if str(each.type) == "Tensor"
    ]

    def run(*args, **options):
        # Only CUDA's histc takes integers.
        if name == "histc" and not args[0].is_floating_point():
            return operator(args[0].float(), *args[1:], **options).to(args[0].dtype)
        # Told the size of its result, repeat_interleave need not read it back.
        if options.get("output_size") is None:
            for kind in _waits_of(name, args):
                note_wait(kind, current_stream())
        # In `x + 1`, the 1 arrives as a number where this overload declares a tensor. torch must choose again.
        has_number = any(isinstance(args[place], int | float) for place in tensor_places if place < len(args))
        return run_on_host(operator.overloadpacket if has_number else operator, name, args, options)

    return run


def register(name, kernel):
    _library.impl(name, kernel, "CUDA")


def register_all():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, short_name = full_name.partition("::")
        if namespace != "aten" or has_kernel(full_name, "CUDA"):
            continue
        if has_kernel(full_name, "CPU") or short_name in GENERIC:
            name, _, overload = short_name.partition(".")
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            register(operator, _kernel(operator, name))
