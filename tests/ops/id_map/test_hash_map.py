import random

import pytest
import torch

from recsys.kernels.id_map.arguments import PROBATION, Admission, Ids, Overflow, Section
from recsys.ops.backends import id_map_for
from recsys.ops.id_map import torch as torch_backend
from recsys.ops.id_map.hash_map import HashMap, only
from recsys.ops.layout import Table, layout_of


def hash_maps(rooms, device, after, mark=0):
    layout, firsts = layout_of(Table(f"t{at}", 1, 1) for at in range(len(rooms))), range(len(rooms) + 1)
    like = Section(0, first_row=2, has_padding=1, padding=-1, admit_after=after, first_flag=mark)
    sections = [like._replace(slots=room) for room in rooms]
    waiting = [Section(room, first_row=1 + sum(rooms[:at])) for at, room in enumerate(rooms)]
    return (
        HashMap(layout, firsts, sections, torch.device(device)),
        HashMap(layout, firsts, waiting, torch.device(device), counted=True),
    )


def place(backend, main, waiting, ids, held, after):
    admission = None
    if after > 1:
        known = backend.find(main.entries, ids, torch.int32).rows
        count_rows, _ = backend.place(waiting.entries, ids, torch.int64, (), Overflow(), known=known)
        admission = Admission(count_rows.rows, waiting.entries.counts)
    found, moves = backend.place(main.entries, ids, torch.int64, held, Overflow(), admission=admission)
    return found, moves.records[: moves.total[0]].cpu()


@pytest.mark.parametrize(("after", "mark"), [(1, 0), (2, 0), (1, PROBATION)])
def test_the_kernels_give_every_id_the_slot_that_pytorch_gives_it(on, after, mark):
    """Over several programs, with tables that overflow, pass through or are larger than a window."""
    if on == "cpu" and id_map_for(torch.device(on)) is torch_backend:
        pytest.skip("compares the two backends")
    scale, calls = (1, 3) if on == "cpu" else (20, 40)
    rooms, draw = (20, 0, 9000 * scale**2), random.Random(after)
    sides = [(id_map_for(torch.device(on)), on), (torch_backend, "cpu")]
    sides = [(backend, device, *hash_maps(rooms, device, after, mark), []) for backend, device in sides]
    last_used = torch.randint(-40, 1, (rooms[2],)).int() + 40 | torch.randint(2, (rooms[2],)).int() * mark
    state = {
        "ids": torch.arange(rooms[2]) << 33,
        "stamps": last_used,
        "books": torch.tensor([rooms[2] - 50, 8000, 40, 0, 0]),
    }
    for _, _, main, _, _ in sides:
        main.load(2, state)
    for _ in range(calls):
        counts = [draw.randrange(40), draw.randrange(9), draw.randrange(1030, 1200) * scale]
        new = torch.randint(-3, 150 * scale, (sum(counts),)) * draw.randrange(1, 3)
        values = new.where(torch.rand(len(new)) < 0.3, torch.randint(rooms[2], new.shape) << 33)
        bounds, holds, results = torch.tensor([0, *counts]).cumsum(0), draw.random() < 0.5, []
        for backend, device, main, waiting, held in sides:
            found, moves = place(
                backend, main, waiting, Ids(values.to(device), bounds.to(device)), held[-1:] * holds, after
            )
            held.append(found)
            results.append([found.rows, moves, [each.state(at) for each in (main, waiting) for at in (0, 2)]])
        torch.testing.assert_close(*results, rtol=0, atol=0, check_device=False)
    _, _, main, _, _ = sides[0]
    assert main.counters(2).evictions > 0
    for table in (0, 2):
        rows = main.find(only(table, main.ids(table).contiguous(), rooms), torch.int64).rows
        assert torch.equal(rows.cpu(), torch.arange(len(rows)) + 2)


def test_the_slots_that_are_evicted_are_among_the_oldest():
    main, _ = hash_maps((20_000,), "cpu", 1)
    for call in range(300):
        ids = torch.arange(call * 100, call * 100 + 100)
        _, moves = main.place(only(0, torch.cat([ids, torch.arange(50)]), [0]), torch.int64, (), Overflow())
        assert all(50 <= old < ids[0] - 5000 for old in moves.records[:, 3].tolist() if old >= 0)
    assert main.counters(0).evictions == 10_000


@pytest.mark.parametrize(("mark", "evicted"), [(0, 0), (PROBATION, 1)])
def test_an_id_that_has_come_back_outlasts_a_later_one_on_probation(on, mark, evicted):
    main, _ = hash_maps((3,), on, 1, mark)
    # Id 1 is asked for twice as well, but as soon again as after a prefetch.
    for id in (0, 2, 2, 2, 0, 1, 1, 2, 2, 2, 3):
        _, moves = main.place(only(0, torch.tensor([id], device=on), [0]), torch.int64, (), Overflow())
    assert moves.records[0, 2:].tolist() == [3, evicted]
