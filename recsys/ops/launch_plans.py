"""Repeating a pass's allocations and launches without the Python that led to them.

An eager step is bound by the host. So once a pass has met arguments of one form several times, a run of it is
recorded as a plan, which later calls follow with their own addresses. Unlike a CUDA graph, a plan keeps no
buffer and copies no input: it allocates on every call, and launches on the current stream.

As in a CUDA graph, a pass's effects on the host are not repeated. A pass that does anything on the device but
allocate, take views and launch through a `Launcher` gets no plan, and goes on running as it is.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import call, itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from recsys.ops.backends import is_on_kernels, launching
from recsys.ops.layout import Layout, cached_with_first
from recsys.torch_private import allocator, operators_are_watched, watching_operators

Result = TypeVar("Result")

# Recording takes as long as several calls, so forms that come only now and then must not be recorded.
LEAST_REPEATS, MOST_FORMS = 8, 256
# After so many calls in a row with no plan, as with ragged batches, only one in a few still looks for one.
MOST_MISSES, LOOK_EVERY = 128, 7
# A plan's working memory is one allocation, of which no part is reused. Larger passes are bound by the GPU.
MOST_SCRATCH_BYTES, ALIGNMENT = 1 << 27, 512
# Whether each operator that allocates also zeroes.
_ZEROES = {
    f"aten::{name.format(kind)}": kind == "zeros"
    for kind in ("empty", "zeros")
    for name in ("{}", "new_{}", "{}_like")
}
_PLAIN = {type(None), bool, int, float, str, torch.dtype}


class LaunchPlans:
    def __init__(self) -> None:
        # By form: how often it has come, its plan, or None if it can have none.
        self._known: dict[tuple[object, ...], int | _Plan | None] = {}
        self._misses = 0

    def run(
        self, work: Callable[..., Result], device: torch.device, *arguments: Any, **numbers: float
    ) -> Result:
        """`work(*arguments, **numbers)`, which must depend on nothing else that can change.

        Args:
            arguments: Tensors, hashable values, and tuples of these. A plan serves tensors of the same types,
                shapes, strides and alignment. Those in a list must also stay at the same addresses.
            numbers: May differ from call to call, and must reach the kernels unchanged.
        """
        self._misses += 1
        if self._misses > MOST_MISSES and self._misses % LOOK_EVERY:
            return work(*arguments, **numbers)
        if not is_on_kernels(device) or operators_are_watched() or not launching().is_immediate(device):
            return work(*arguments, **numbers)
        form: list[object] = [work, device, *numbers]
        inputs: list[Tensor] = []
        _describe(arguments, form, inputs)
        known = self._known.get(key := tuple(form), 0)
        if isinstance(known, _Plan):
            self._misses = 0
            return known.follow([*map(Tensor.data_ptr, inputs), *numbers.values()])  # type: ignore[no-any-return]
        if known == LEAST_REPEATS:
            self._known[key] = None
            result, self._known[key] = _record(work, device, arguments, inputs, numbers)
            return result  # type: ignore[no-any-return]
        if known is not None:
            self._known[key] = known + 1
            if len(self._known) > MOST_FORMS:
                self._known.pop(next(iter(self._known)), None)
        return work(*arguments, **numbers)


@cached_with_first
def plans_of(layout: Layout) -> LaunchPlans:
    return LaunchPlans()


def _describe(values: Iterable[Any], form: list[object], inputs: list[Tensor]) -> None:
    for value in values:
        if (kind := type(value)) in _PLAIN:
            form.append(value)
        elif kind is Layout:
            form.append(value.number)  # It may hold the plans.
        elif kind is list:
            form.append(value[0].dtype)
            form += map(Tensor.data_ptr, value)
        elif issubclass(kind, tuple):
            _describe(value, form, inputs)
        elif isinstance(value, Tensor):
            inputs.append(value)
            form += value.dtype, value.shape, value.stride(), value.data_ptr() & 15
        else:
            form.append(value)


class _Plan(NamedTuple):
    """Launches pick their arguments from one list of values.

    It has the inputs' addresses, the numbers, the allocations' addresses, the stream, the `offsets` and
    the `constants`.
    """

    device: torch.device
    allocators: list[Callable[[], Tensor]]
    zeroed: list[int]  # of the allocations
    current_stream: Callable[[], int]
    offsets: list[tuple[int, int]]  # an earlier value, and what to add to it
    constants: list[Any]
    launches: list[tuple[Callable[..., None], Callable[..., Any]]]
    assemble: Callable[[list[Tensor]], Any]  # the result, from the allocations
    kept: list[Tensor]  # whose addresses are among the constants

    def follow(self, values: list[Any]) -> Any:
        with launching().on_device(self.device):
            made = list(map(call, self.allocators))
            for at in self.zeroed:
                made[at].zero_()
            values += *map(Tensor.data_ptr, made), self.current_stream()
            values += [values[at] + offset for at, offset in self.offsets]
            values += self.constants
            for run, pick in self.launches:
                run(*pick(values))
        return self.assemble(made)


class _Unplannable(Exception):
    pass


def _origin(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _record(
    work: Callable[..., Any],
    device: torch.device,
    arguments: tuple[Any, ...],
    inputs: list[Tensor],
    numbers: dict[str, float],
) -> tuple[Any, _Plan | None]:
    # New objects, by which they are told from equal numbers among the kernels' arguments.
    numbers = {name: value + 0.0 for name, value in numbers.items()}
    recording = _Recording(device, inputs, list(numbers.values()))
    with watching_operators(recording.note_operator), launching().noting_launches(recording.note_launch):
        result = work(*arguments, **numbers)
    placed = [tensor for argument in arguments if isinstance(argument, list) for tensor in argument]
    try:
        return result, recording.plan(result, placed)
    except _Unplannable:
        return result, None


class _Recording:
    def __init__(self, device: torch.device, inputs: list[Tensor], numbers: list[float]) -> None:
        self._device, self._inputs, self._numbers = device, inputs, numbers
        # These are held, so that no two come to lie at one address.
        self._allocations: dict[int, tuple[bool, Tensor]] = {}
        self._launches: list[tuple[Callable[..., None], list[Any]]] = []
        self._is_complete = True
        self._allocators: list[Callable[[], Tensor]] = []
        # By an allocation's origin: the plan's allocator for it, and its offset in what that gives.
        self._places: dict[int, tuple[int, int]] = {}

    def note_operator(self, operator: Any, arguments: Sequence[Any], result: Any) -> None:
        zeroes = _ZEROES.get(operator.name().partition(".")[0])
        if not self._is_complete:
            return
        if zeroes is not None and result.device == self._device and result.is_contiguous() and result.numel():
            self._allocations[_origin(result)] = zeroes, result
        else:
            views = result if isinstance(result, list | tuple) else [result]
            self._is_complete = operator.is_view and all(_origin(at) == _origin(arguments[0]) for at in views)

    def note_launch(self, run: Callable[..., None] | None, arguments: list[Any]) -> None:
        if run is None:
            self._is_complete = False
        elif self._is_complete:
            self._launches.append((run, arguments))

    def plan(self, result: Any, placed: list[Tensor]) -> _Plan:
        # With no allocation seen, torch may have been hiding its operators.
        if not (self._is_complete and self._allocations):
            raise _Unplannable
        assemble = self._assembler(result)
        for zeroes in (False, True):
            self._join_scratch(zeroes)
        zeroed = {self._places[origin][0] for origin, (zeroes, _) in self._allocations.items() if zeroes}
        current_stream = launching().stream_getter(self._device.index)
        others = {*self._allocations, *map(_origin, (*self._inputs, *placed))}
        tensors = (at for _, arguments in self._launches for at in arguments if isinstance(at, Tensor))
        return _Plan(
            self._device,
            self._allocators,
            sorted(zeroed),
            current_stream,
            *self._pick_arguments(current_stream()),
            assemble,
            [tensor for tensor in tensors if _origin(tensor) not in others],
        )

    def _assembler(self, result: Any) -> Callable[[list[Tensor]], Any]:
        if result is None:
            return lambda _: None
        if isinstance(result, tuple):
            kind, parts = type(result), list(map(self._assembler, result))
            return lambda made: tuple.__new__(kind, [part(made) for part in parts])
        _, whole = self._allocations.get(origin := _origin(result), (None, None))
        is_whole = whole is not None and result.is_set_to(whole) and result.dtype == whole.dtype
        if not is_whole or origin in self._places:
            raise _Unplannable
        self._places[origin] = (at := len(self._allocators)), 0
        self._allocators.append(allocator(self._device, tuple(result.shape), result.stride(), result.dtype))
        return itemgetter(at)

    def _join_scratch(self, zeroed: bool) -> None:
        size = 0
        for origin, (zeroes, tensor) in self._allocations.items():
            if zeroes == zeroed and origin not in self._places:
                self._places[origin] = len(self._allocators), size
                size += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        if size > MOST_SCRATCH_BYTES:
            raise _Unplannable
        if size:
            self._allocators.append(allocator(self._device, (size // 4,), (1,), torch.int32))

    def _pick_arguments(self, stream: int) -> tuple[list[Any], list[Any], list[Any]]:
        """The offsets, the constants and the launches of the plan."""
        num_passed, stream_argument = len(self._inputs) + len(self._numbers), launching().STREAM_ARGUMENT
        sources = [list(map(self._source, arguments)) for _, arguments in self._launches]
        found = {source for row in sources for source in row if source is not None}
        if any((at, 0) not in found for at in range(len(self._inputs), num_passed)):  # A number was changed.
            raise _Unplannable
        bases = [(at, 0) for at in range(num_passed + len(self._allocators) + 1)]
        offsets = sorted(found - set(bases))
        indices = {source: at for at, source in enumerate(bases + offsets)}
        constants, launches = list[Any](), []
        for (run, arguments), row in zip(self._launches, sources, strict=True):
            if arguments[stream_argument] != stream:
                raise _Unplannable
            picks, row[stream_argument] = [], bases[-1]
            for argument, source in zip(arguments, row, strict=True):
                picks.append(len(indices) + len(constants) if source is None else indices[source])
                if source is None:
                    constants.append(argument.data_ptr() if isinstance(argument, Tensor) else argument)
            launches.append((run, itemgetter(*picks)))
        return offsets, constants, launches

    def _source(self, argument: object) -> tuple[int, int] | None:
        """The value and offset that a kernel's argument is made of, or None if it stays the same."""
        passed = [*self._inputs, *self._numbers]
        found = [(at, 0) for at, value in enumerate(passed) if value is argument]
        if not found and isinstance(argument, Tensor) and argument.numel():
            origin, address = _origin(argument), argument.data_ptr()
            if origin in self._places:
                allocation, offset = self._places[origin]
                return len(passed) + allocation, offset + address - origin
            found = [
                (at, address - tensor.data_ptr())
                for at, tensor in enumerate(self._inputs)
                if _origin(tensor) == origin
            ]
            if not all(0 <= offset < self._inputs[at].nbytes for at, offset in found):
                raise _Unplannable
        if len(found) > 1:  # What shares memory now may lie apart in a later call.
            raise _Unplannable
        return found[0] if found else None
