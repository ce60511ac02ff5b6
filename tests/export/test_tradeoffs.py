import pytest

from recsys import ConfigError
from recsys.export.tradeoffs import choose_bits

SIZES = {
    8: {"large": 800, "touchy": 800, "small": 80},
    4: {"large": 400, "touchy": 400, "small": 40},
    2: {"large": 200, "touchy": 200, "small": 20},
}
HARM = {"large": {8: 0, 4: 2, 2: 6}, "touchy": {8: 1, 4: 20, 2: 80}, "small": {8: 0, 4: 1, 2: 5}}


def harm(bits):
    return sum(HARM[name][width] for name, width in bits.items())


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(1, [8, 8, 8]), (3, [4, 8, 8]), (7, [2, 8, 8]), (8, [2, 8, 4]), (27, [2, 4, 4]), (91, [2, 2, 2])],
)
def test_the_budget_goes_where_it_saves_most(budget, expected):
    assert list(choose_bits(SIZES, harm, harm, budget).values()) == expected


def test_a_budget_that_nothing_meets_is_refused():
    with pytest.raises(ConfigError, match="even 8 bits lose 1 of a validation score"):
        choose_bits(SIZES, harm, harm, 0.5)
