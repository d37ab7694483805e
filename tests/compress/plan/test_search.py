"""The search for a drop, on a series of plans whose drops are known."""

from types import SimpleNamespace

import pytest

from ndspark.compress.plan.search import Search
from ndspark.compress.plan.trial import Trial
from ndspark.compress.plan.within_drop import HeldOut, within_drop

PLANS = [(step,) for step in range(201)]


def loss(plan):
    return plan[0] / 2000


def cost(plan):
    return 1 / (1 + 100 * loss(plan))


def cheapest_within_loss(limit):
    return [plan for plan in PLANS if loss(plan) <= limit][-1]


PLANNER = SimpleNamespace(
    least_loss=PLANS[0],
    cheapest=PLANS[-1],
    price=cost,
    loss=loss,
    cheapest_within_loss=cheapest_within_loss,
)


def searched(tried, confirmed):
    """Choosing passes the `tried` plans, and confirming passes those up to `confirmed`."""

    def build(plan):
        return Trial(plan, None, cost(plan), {}, {"drop": 0.5, "drop_error": 0})

    def confirm(trial):
        return {"drop": 0.5 if trial.plan[0] <= confirmed else 1.1, "drop_error": 0}

    search = Search(PLANNER, None, build)
    for step in tried:
        search.build((step,))
    return within_drop(search, 1, len(tried), confirm, HeldOut(1000, 1), None, None).plan[0]


@pytest.mark.parametrize("wide_on", ["choosing", "confirming"])
@pytest.mark.parametrize(("value", "passes"), [(None, False), (39.5, True)])
def test_a_searchs_agreement_must_pass_by_its_whole_interval(wide_on, value, passes):
    """Plan 3 passes by its standard errors, which is enough for a metric that has a value."""

    def figures(plan, rows):
        high = 1.03 if plan[0] == 3 and rows == wide_on else 0.99
        return {"drop": 0.9, "drop_error": 0.06, "drop_high": high, "queries": 600}

    def build(plan):
        return Trial(plan, None, cost(plan), {"value": value}, figures(plan, "choosing"))

    search = Search(PLANNER, None, build)
    for step in (2, 3):
        search.build((step,))

    def confirm(trial):
        return figures(trial.plan, "confirming")

    chosen = within_drop(search, 1, 2, confirm, HeldOut(1200, 1), None, None).plan[0]
    assert chosen <= 3 and (chosen == 3) == passes


@pytest.mark.parametrize(
    ("tried", "confirmed", "expected"),
    [
        ((21, 101), 90, 60),  # 21 passes too, but is twice as dear
        ((55, 101), 90, 55),  # 60 is not worth another fit
        ((11, 101), 12, 11),  # 60 and 36 fail, and 11 still gets its turn
    ],
)
def test_a_failed_confirmation_falls_back_no_further_than_it_must(tried, confirmed, expected):
    assert searched(tried, confirmed) == expected
