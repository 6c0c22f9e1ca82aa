"""Where each value of a checkpoint lies in a model's memory.

Loaders fuse q, k and v, stack experts, transpose, pad, and keep one slice for each tensor-parallel rank. We keep
no table of that. We watch the loader at work and note every copy that it makes, from a window of one tensor to
a window of another. Any position can then be followed along those copies. Where a loader applies a function to each
value, as Mamba's takes -exp(A), we note that too.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from rollout.model.weights.patches import Named, Sparse

_OPS = torch.ops.aten
_CLONES = (_OPS.clone.default, _OPS._to_copy.default, _OPS._pin_memory.default)


class _End(NamedTuple):
    """A named tensor where copies begin or end. Those in between are known by their storage."""

    name: str
    is_source: bool


class _Window(NamedTuple):
    owner: Hashable
    offset: int
    strides: tuple[int, ...]


class _Copy(NamedTuple):
    shape: tuple[int, ...]
    source: _Window
    target: _Window
    function: Callable[[Tensor], Tensor] | None = None  # of each value on its way

    def move(self, given: Sparse) -> Sparse:
        """Those of the values that lie in the source window, at their positions in the target."""
        shape, source, target, function = self
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, source.strides, strict=True))
        inside = slice(*given.positions.searchsorted([source.offset, source.offset + span]))
        positions, values = given.positions[inside], given.values[inside]
        if function:
            values = function(as_tensor(values)).float().cpu().numpy()
        if not len(positions) or (
            span == prod(shape) and source.strides == target.strides
        ):  # one unbroken run
            shift = target.offset - source.offset
            return Sparse(positions + shift if shift else positions, values)
        rest, moved = positions - source.offset, np.full(len(positions), target.offset)
        dimensions = zip(source.strides, shape, target.strides, strict=True)
        for stride, size, target_stride in sorted(dimensions, reverse=True):
            index = rest // stride  # several times as fast as np.divmod
            rest -= index * stride
            # Drop what the inner dimensions cannot reach, such as the other tensor-parallel ranks' columns.
            span -= (size - 1) * stride
            kept = np.flatnonzero((index < size) & (rest < span))
            rest, values, moved = rest[kept], values[kept], moved[kept] + index[kept] * target_stride
        order = moved.argsort(kind="stable")
        return Sparse(moved[order], values[order])


class Layout:
    """From named source tensors to named target tensors."""

    def __init__(self, copies: list[_Copy], shapes: dict[_End, tuple[int, ...]]) -> None:
        self.shapes = {end.name: shape for end, shape in shapes.items() if not end.is_source}  # the targets'
        self._copies, self._shapes = copies, shapes
        self._leaving: dict[Hashable, list[_Copy]] = defaultdict(list)
        for copy in copies:
            self._leaving[copy.source.owner].append(copy)

    def place(self, tensors: Iterable[Named]) -> Iterator[Named]:
        """The same values by target. One that the loader drops is left out, and a tied one comes twice."""
        for name, given in tensors:
            yield from self._follow(_End(name, True), given)

    def targets_of(self, sources: Iterable[str]) -> set[str]:
        """The targets that get any of their values from these sources."""
        reached: set[Hashable] = {_End(name, True) for name in sources}
        pending = list(reached)
        while pending:
            found = {copy.target.owner for copy in self._leaving.get(pending.pop(), ())} - reached
            reached |= found
            pending += found
        return {end.name for end in reached if isinstance(end, _End) and not end.is_source}

    def reversed(self) -> "Layout":
        def turned(window: _Window) -> _Window:
            end = window.owner
            return (
                window._replace(owner=_End(end.name, not end.is_source)) if isinstance(end, _End) else window
            )

        copies = [
            _Copy(shape, turned(target), turned(source))
            for shape, source, target, function in self._copies
            if not function
        ]
        return Layout(
            copies, {_End(name, not source): shape for (name, source), shape in self._shapes.items()}
        )

    def _follow(self, owner: Hashable, given: Sparse) -> Iterator[Named]:
        if isinstance(owner, _End) and not owner.is_source:
            yield owner.name, given
        for copy in self._leaving.get(owner, ()):
            if len((moved := copy.move(given)).positions):
                yield from self._follow(copy.target.owner, moved)


class Trace(TorchDispatchMode):
    """Name a loader's inputs with `source`, run it inside `with trace`, and give its results to `layout`."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: list[_Copy] = []
        self._storages: list[StorageWeakRef] = []  # they free their data, but no other can take their address
        self._shapes: dict[_End, tuple[int, ...]] = {}
        self._computed: set[Hashable] = set()  # storages whose values came out of a function
        self._rewrites: Counter[int] = (
            Counter()
        )  # a storage that is overwritten with such values counts as a new one

    def source(self, name: str, tensor: Tensor) -> Tensor:
        self._note(tensor, self._named(_End(name, True), tensor), self._window(tensor))
        return tensor

    def layout(self, targets: dict[str, Tensor]) -> Layout:
        for name, tensor in targets.items():
            self._note(tensor, self._window(tensor), self._named(_End(name, False), tensor))
        return Layout(self._copies, self._shapes)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        pairs: Iterable[tuple[Tensor, Tensor]] = ()
        if op is _OPS.copy_.default and isinstance(args[1], Tensor) and args[1].numel() == result.numel():
            pairs = [(args[1].view(result.shape), result)]
        elif op in _CLONES:
            pairs = [(args[0], result)]
        elif op in (_OPS.cat.default, _OPS.stack.default):
            parts, dim = [part for part in args[0] if part.numel()], args[1] if args[1:] else 0
            stacked = op is _OPS.stack.default
            places = result.unbind(dim) if stacked else result.split([part.shape[dim] for part in parts], dim)
            pairs = zip(parts, places, strict=False)
        elif _is_function_of_each_value(op, args):
            like, rest = args[0].new_empty(0), args[1:]
            self._computed.add((window := self._window(result)).owner)
            self._note(result, self._window(args[0]), window, lambda x: op(x.to(like), *rest, **kwargs or {}))
        for source, target in pairs:
            window = self._window(source)
            if window.owner in self._computed and target.nbytes == target.untyped_storage().nbytes():
                self._rewrites[StorageWeakRef(target.untyped_storage()).cdata] += 1
                self._computed.add(self._window(target).owner)
            self._note(target, window, self._window(target))
        return result

    def _named(self, end: _End, tensor: Tensor) -> _Window:
        self._shapes[end] = shape = tuple(tensor.shape)
        return _Window(end, 0, tuple(prod(shape[dim + 1 :]) for dim, size in enumerate(shape) if size > 1))

    def _note(self, like: Tensor, source: _Window, target: _Window, function: Any = None) -> None:
        # A stride of 0 repeats values, and a copy within one tensor could lead round in a circle.
        if like.numel() and all(source.strides) and source.owner != target.owner:
            self._copies.append(
                _Copy(tuple(size for size in like.shape if size > 1), source, target, function)
            )

    def _window(self, tensor: Tensor) -> _Window:
        self._storages.append(storage := StorageWeakRef(tensor.untyped_storage()))
        strides = tuple(
            stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1
        )
        return _Window((storage.cdata, self._rewrites[storage.cdata]), int(tensor.storage_offset()), strides)


def _is_function_of_each_value(op: Any, args: Any) -> bool:
    tensors = [index for index, argument in enumerate(args) if isinstance(argument, Tensor)]
    return torch.Tag.pointwise in op.tags and not op._schema.is_mutable and tensors == [0]


def as_tensor(values: NDArray[Any]) -> Tensor:
    """The `values` of a `Sparse`."""
    tensor = torch.from_numpy(values)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor


def saved_layout(
    rename: Callable[[dict[str, Tensor]], dict[str, Tensor]], weights: dict[str, Tensor]
) -> Layout:
    """From a model's weights to the tensors in its files, which `rename` makes of them. It moves no data."""
    # Tied weights are one tensor under two names, and so are their stand-ins.
    empty = {id(weight): torch.empty(weight.shape, device="meta") for weight in weights.values()}
    trace = Trace()
    sources = {name: trace.source(name, empty[id(weight)]) for name, weight in weights.items()}
    with trace:
        saved = rename(sources)
    return trace.layout(saved)
