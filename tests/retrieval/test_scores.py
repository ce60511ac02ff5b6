"""The metrics, the losses, the neighbour counts and the search, against values worked out in full."""

import math
from collections import Counter
from itertools import permutations

import numpy as np
import pytest
import torch

from recsys.data.arrays import offsets_of
from recsys.data.events import neighbours as counting
from recsys.data.events.log import Histories
from recsys.inference.retrieval.evaluation import BASELINES, MIXTURES, choose_weights, new_share
from recsys.inference.retrieval.search import Search, Weights
from recsys.metrics.retrieval import list_metrics
from recsys.models.retrieval import QueryTower, unit
from recsys.models.tasks import RetrievalTask

W = 1 / math.log2(3)


def histories_of(lists):
    items = np.array([item for row in lists for item in row], np.int32)
    return Histories(offsets_of(np.array([*map(len, lists)])), items, np.zeros(len(items), np.uint8))


def metrics_of(scores, *arguments):
    return list_metrics([scores], *arguments)[0][0]


def tower_of(name, **options):
    options = {"layers": 2, "history": 8, "temperature": 0.1, "dropout": 0, "is_ordered": True} | options
    return QueryTower(name, embedding_dim=8, **options).eval()


def test_recall_counts_all_targets_and_the_ideal_list_has_k():
    is_target = torch.tensor([[1, 0, 1, 1, 0], [0, 1, 0, 0, 0]]).bool()
    found = metrics_of(torch.tensor([[5.0, 4, 3, 2, 1]] * 2), is_target, is_target.sum(1), 2)
    assert found.mean(0).tolist() == pytest.approx([(1 / 3 + 1) / 2, (1 / (1 + W) + W) / 2, 0.75])


def test_ties_are_averaged_and_nan_is_an_error():
    is_target, one = torch.tensor([[False, False, True, False, False]]), torch.tensor([1])
    assert metrics_of(torch.ones(1, 5), is_target, one, 2)[0, :2].tolist() == pytest.approx(
        [0.4, 0.3262], 1e-3
    )
    with pytest.raises(ValueError, match="NaN"):
        metrics_of(torch.full((1, 5), math.nan), is_target, one, 2)


@pytest.mark.parametrize("k", [1, 3, 7])
def test_the_metrics_are_the_means_over_all_orders_of_ties(k):
    scores, is_target = torch.randint(3, (20, 5)).float(), torch.rand(20, 5) < 0.4
    scores[::3, 4], is_target[::3, 4] = -math.inf, False
    targets, expected = is_target.sum(1) + 1, []
    for row, marks, count in zip(scores.tolist(), is_target.tolist(), targets.tolist(), strict=True):
        ideal, orders = sum(1 / math.log2(rank + 2) for rank in range(min(count, k))), []
        for order in permutations(range(5)):
            hits = [rank for rank, at in enumerate(sorted(order, key=lambda at: -row[at])[:k]) if marks[at]]
            gain = sum(1 / math.log2(rank + 2) for rank in hits)
            orders.append([len(hits) / count, gain / ideal, 1 / (hits[0] + 1) if hits else 0])
        expected.append(np.mean(orders, 0))
    np.testing.assert_allclose(metrics_of(scores, is_target, targets, k), expected, atol=1e-12)


def losses_at_zero(targets, times, chances):
    draws = torch.stack([torch.tensor(times), torch.tensor(chances).log()])
    vectors = torch.zeros(1, 4), torch.ones(len(times), 4)
    return [RetrievalTask().loss(vectors, torch.tensor([target]), draws).item() for target in targets]


def test_an_item_is_not_its_own_negative():
    assert losses_at_zero([0, 0, 1], [2.0, 1, 0], [0.3] * 3) == pytest.approx(np.log([2, 2, 3]))


def test_a_sampled_logit_is_corrected_by_its_chance():
    assert losses_at_zero([0, 1], [1.0, 1], [0.75, 0.25]) == pytest.approx([math.log(4), 0.2877], 1e-3)


def test_16_bit_vectors_give_a_finite_loss():
    query, items = torch.tensor([[200, 200]]).half(), torch.tensor([[200, 200], [200, 199]]).half()
    draws = torch.tensor([[1.0, 1], [0, 0]])
    assert RetrievalTask().loss((query, items), torch.tensor([1]), draws).item() == pytest.approx(200)


@pytest.mark.parametrize("name", ["sasrec", "two_tower"])
def test_a_state_depends_on_no_later_event_and_no_other_user(name):
    tower, items = tower_of(name), unit(torch.randn(9, 8))

    def states(inputs, owners):
        return tower(items, torch.tensor([[inputs], [owners], [[0] * len(inputs)]]))

    alone = states([-1, 0], [5, 5])
    packed = states([-1, 6, 7, 8, -1, 0, 1, 2], [4, 4, 4, 4, 5, 5, 5, 5])
    torch.testing.assert_close(packed[4:6], alone)
    assert not torch.allclose(states([-1, 3], [5, 5])[1], alone[1], atol=0.1)


def test_the_neighbours_are_the_damped_counts_in_pieces_of_any_size(monkeypatch):
    draw = np.random.default_rng(0)
    lists = [draw.integers(30, size=size).tolist() for size in draw.integers(0, 25, size=40)]
    counts, pairs = Counter(item for row in lists for item in row), Counter()
    for row in lists:
        for (at, item), (other_at, other) in permutations(enumerate(row), 2):
            if abs(at - other_at) <= 10:
                weight = (1 if other_at > at else counting._BACKWARD) / abs(at - other_at) ** 0.5
                pairs[item, other] += weight / counts[item] ** 0.5 / counts[other] ** counting._DAMPING
    monkeypatch.setattr(counting, "_PIECE_PAIRS", 500)
    monkeypatch.setattr(counting, "_MOST_NEIGHBOURS", 20)
    found = counting.count_neighbours(histories_of(lists), 32, is_ordered=True)
    scale = found.weights[0] / pairs[0, found.items[0]]
    for item in range(32):
        own = slice(*found.offsets[item : item + 2])
        strongest = sorted((weight for (first, _), weight in pairs.items() if first == item), reverse=True)[
            :20
        ]
        assert found.weights[own] / scale == pytest.approx(strongest, 1e-3)
        assert found.weights[own] / scale == pytest.approx(
            [pairs[item, other] for other in found.items[own]], 1e-5
        )


@pytest.mark.parametrize("weights", [Weights(0, 0), Weights(1, 1), Weights(1024, 4), *BASELINES.values()])
def test_the_search_finds_what_scoring_every_item_finds(weights):
    draw, size = np.random.default_rng(0), 400
    log = histories_of([(draw.random(6) ** 2 * size).astype(int) for _ in range(200)])
    neighbours, counts = (
        counting.count_neighbours(log, size, is_ordered=True),
        np.bincount(log.items, minlength=size),
    )
    search = Search(
        tower_of("sasrec"),
        unit(torch.randn(size, 8)),
        None,
        neighbours,
        counts,
        draw.random(size) < 0.8,
        True,
    )
    users = np.arange(20)
    few, every = (search.candidates(log.take(users), users, k, exclude_seen=True) for k in (5, size))
    assert few.items.shape[1] < every.items.shape[1] * 0.7
    for user, items in enumerate(every.items.tolist()):
        assert {*items} - {size} == {*np.flatnonzero(search.allowed)} - {*log.items[6 * user : 6 * user + 6]}
    found, expected = (
        one.items.gather(1, (-one.scores(weights)).argsort(stable=True)[:, :5]) for one in (few, every)
    )
    assert found.tolist() == expected.tolist()


@pytest.mark.parametrize(("lead", "is_proven"), [(0, False), (10, False), (14, True)])
def test_a_lead_that_may_be_luck_leaves_the_better_baseline(lead, is_proven):
    hits = np.zeros((len(MIXTURES) + 2, 100))
    hits[-2, :20], hits[-1, :15], hits[1, 2 : 22 + lead] = 1, 1, 1
    assert choose_weights(hits.mean(1), hits @ hits.T / 100, 100) == (1 if is_proven else len(MIXTURES))


@pytest.mark.parametrize(("new", "is_proven"), [(0, True), (0.1, True), (0.4, False)])
def test_a_mixture_must_lead_without_the_share_of_new_items(new, is_proven):
    hits = np.zeros((len(MIXTURES) + 2, 100))
    hits[-2, :20], hits[1, :40] = 1, 1
    assert choose_weights(hits.mean(1), hits @ hits.T / 100, 100, new) == (1 if is_proven else len(MIXTURES))


def test_an_item_is_new_if_it_has_no_earlier_event_and_several_users():
    targets = Histories(np.array([0, 3, 5]), np.array([0, 1, 2, 0, 1]), np.zeros(5, np.uint8))
    assert new_share(targets, np.array([7, 0, 0, 1])) == 0.4


def test_a_near_tie_goes_to_the_neighbours():
    hits, (light, middle, heavy) = np.zeros((len(MIXTURES) + 2, 100)), (Weights(at, 1) for at in (1, 2, 4))
    for weights, users in {light: slice(50), middle: slice(5, 54), heavy: slice(40)}.items():
        hits[MIXTURES.index(weights), users] = 1
    assert MIXTURES[choose_weights(hits.mean(1), hits @ hits.T / 100, 100)] == middle
