import pytest

from recsys.training.optimizers import Schedule


def test_it_warms_up_once_and_decays_in_every_epoch():
    schedule = Schedule(steps_per_epoch=6, warmup_steps=3, decay_fraction=0.5)
    expected = [1 / 4, 2 / 4, 3 / 4, 1, 2 / 3, 1 / 3, 1, 1, 1, 1, 2 / 3, 1 / 3]
    assert [schedule.factor(step) for step in range(12)] == pytest.approx(expected)


@pytest.mark.parametrize("schedule", [Schedule(5, 0, 0.0), Schedule(1, 0, 1.0)])
def test_with_no_decay_or_one_step_an_epoch_it_is_constant(schedule):
    assert {schedule.factor(step) for step in range(12)} == {1}
