"""Where each value of a checkpoint lies in a model's memory.

A loader may fuse q, k and v, stack experts, transpose, pad, or keep one slice for each tensor-parallel rank. We have
no table of what each loader does. Instead, a `Trace` watches the loader at work and notes every copy that it makes.
The resulting `Layout` can follow any position of the checkpoint along those copies, to its place in the model.
`Trace.__torch_dispatch__` has an example.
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
    """A named tensor at which copies begin or end. The tensors in between are known only by their storage."""

    name: str
    is_source: bool


class _Window(NamedTuple):
    """The part of a tensor's memory that a copy reads or writes. Dimensions of size 1 have no stride here."""

    owner: Hashable
    offset: int
    strides: tuple[int, ...]


class _Copy(NamedTuple):
    shape: tuple[int, ...]
    source: _Window
    target: _Window
    # A function that is applied to each value on its way.
    function: Callable[[Tensor], Tensor] | None = None

    def move(self, given: Sparse) -> Sparse:
        """Those of the values that lie in the source window, at their positions in the target."""
        shape, source, target, function = self
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, source.strides, strict=True))
        inside = slice(*given.positions.searchsorted([source.offset, source.offset + span]))
        positions, values = given.positions[inside], given.values[inside]
        if function:
            values = function(as_tensor(values)).float().cpu().numpy()
        # If both windows are contiguous and in the same order, every position moves by the same amount.
        if not len(positions) or (span == prod(shape) and source.strides == target.strides):
            shift = target.offset - source.offset
            return Sparse(positions + shift if shift else positions, values)
        # Otherwise, find each position's index in every dimension, and apply the target's strides to it. In a 2 x 3
        # matrix, position 3 is [1, 0]. If the copy transposes, the target's strides are (1, 2), so it moves to 1.
        rest, moved = positions - source.offset, np.full(len(positions), target.offset)
        dimensions = zip(source.strides, shape, target.strides, strict=True)
        for stride, size, target_stride in sorted(dimensions, reverse=True):
            # These two lines are several times as fast as np.divmod.
            index = rest // stride
            rest -= index * stride
            # Drop what the inner dimensions cannot reach, such as the other tensor-parallel ranks' columns.
            span -= (size - 1) * stride
            kept = np.flatnonzero((index < size) & (rest < span))
            rest, values, moved = rest[kept], values[kept], moved[kept] + index[kept] * target_stride
        order = moved.argsort(kind="stable")
        return Sparse(moved[order], values[order])


class Layout:
    """Maps positions in named source tensors to positions in named target tensors."""

    def __init__(self, copies: list[_Copy], shapes: dict[_End, tuple[int, ...]]) -> None:
        # The shape of each target.
        self.shapes = {end.name: shape for end, shape in shapes.items() if not end.is_source}
        self._copies, self._shapes = copies, shapes
        self._leaving: dict[Hashable, list[_Copy]] = defaultdict(list)
        for copy in copies:
            self._leaving[copy.source.owner].append(copy)

    def place(self, tensors: Iterable[Named]) -> Iterator[Named]:
        """The given values at their places in the targets.

        A value that the loader drops is left out, and a value of a tied weight comes twice.
        """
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
        """The layout from the targets to the sources. Copies that apply a function are left out."""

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
    """Notes a loader's copies. Name its inputs with `source`, run it inside `with trace`, and then call `layout`."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: list[_Copy] = []
        # A weak reference lets a storage free its data, but keeps its id from being given to another storage.
        self._storages: list[StorageWeakRef] = []
        self._shapes: dict[_End, tuple[int, ...]] = {}
        # The storages whose values came out of a function.
        self._computed: set[Hashable] = set()
        # How often each storage was overwritten with such values. After each time, it counts as a new storage.
        self._rewrites: Counter[int] = Counter()

    def source(self, name: str, tensor: Tensor) -> Tensor:
        self._note(tensor, self._named(_End(name, True), tensor), self._window(tensor))
        return tensor

    def layout(self, targets: dict[str, Tensor]) -> Layout:
        for name, tensor in targets.items():
            self._note(tensor, self._window(tensor), self._named(_End(name, False), tensor))
        return Layout(self._copies, self._shapes)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Torch calls this for every operator inside `with trace`. It runs the operator, and notes what was copied.

        Say that a loader fuses two 2 x 4 matrices of the checkpoint into one 4 x 4 weight:

            qk[:2].copy_(q)
            qk[2:].copy_(k)

        Slicing only makes a view, so it is not noted. The second `copy_` is noted as a copy of shape (2, 4), from
        offset 0 of k's storage to offset 8 of qk's. The layout can then tell that position 5 of "k" is position 13
        of "qk". A clone, a cast, `cat` and `stack` are copies in the same way.

        Mamba's loader also computes with a weight:

            A.copy_(stored)
            A.copy_(-exp(A))

        `exp` and the minus are noted as copies that apply a function to each value. The last copy would lead back to
        A, in a circle. So from then on, A's storage counts as a new one.
        """
        result = op(*args, **kwargs or {})
        if op not in _CLONES and _is_function_of_each_value(op, args):
            like, rest = args[0].new_empty(0), args[1:]
            self._computed.add((window := self._window(result)).owner)
            self._note(result, self._window(args[0]), window, lambda x: op(x.to(like), *rest, **kwargs or {}))
        for source, target in _copies_of(op, args, result):
            window = self._window(source)
            # Computed values overwrite the whole of the target's storage, as in the second example.
            if window.owner in self._computed and target.nbytes == target.untyped_storage().nbytes():
                self._rewrites[StorageWeakRef(target.untyped_storage()).cdata] += 1
                self._computed.add(self._window(target).owner)
            self._note(target, window, self._window(target))
        return result

    def _named(self, end: _End, tensor: Tensor) -> _Window:
        self._shapes[end] = shape = tuple(tensor.shape)
        return _Window(end, 0, tuple(prod(shape[dim + 1 :]) for dim, size in enumerate(shape) if size > 1))

    def _note(self, like: Tensor, source: _Window, target: _Window, function: Any = None) -> None:
        # Two kinds of copy are ignored. One with a stride of 0 only repeats values, and one within a single storage
        # could lead round in a circle.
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


def _copies_of(op: Any, args: Any, result: Any) -> Iterable[tuple[Tensor, Tensor]]:
    """Each tensor that an operator has copied, with the part of its result that holds the copy."""
    if op is _OPS.copy_.default and isinstance(args[1], Tensor) and args[1].numel() == result.numel():
        return [(args[1].view(result.shape), result)]
    if op in _CLONES:
        return [(args[0], result)]
    if op in (_OPS.cat.default, _OPS.stack.default):
        parts, dim = [part for part in args[0] if part.numel()], args[1] if args[1:] else 0
        stacked = op is _OPS.stack.default
        places = result.unbind(dim) if stacked else result.split([part.shape[dim] for part in parts], dim)
        return zip(parts, places, strict=False)
    return ()


def _is_function_of_each_value(op: Any, args: Any) -> bool:
    tensors = [index for index, argument in enumerate(args) if isinstance(argument, Tensor)]
    return torch.Tag.pointwise in op.tags and not op._schema.is_mutable and tensors == [0]


def as_tensor(values: NDArray[Any]) -> Tensor:
    """The `values` of a `Sparse` as a tensor, in which int16 becomes the bfloat16 that it stands for."""
    tensor = torch.from_numpy(values)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor


def saved_layout(
    rename: Callable[[dict[str, Tensor]], dict[str, Tensor]], weights: dict[str, Tensor]
) -> Layout:
    """The layout from a model's weights to the tensors in its files, which `rename` makes of them.

    `rename` runs on tensors of the meta device, so no data is moved.
    """
    # Tied weights are one tensor under two names, and so are their stand-ins.
    empty = {id(weight): torch.empty(weight.shape, device="meta") for weight in weights.values()}
    trace = Trace()
    sources = {name: trace.source(name, empty[id(weight)]) for name, weight in weights.items()}
    with trace:
        saved = rename(sources)
    return trace.layout(saved)
