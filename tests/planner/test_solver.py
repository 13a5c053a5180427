"""The solver's three ways, against brute force and against each other."""

import itertools

import numpy as np
import pytest
from support.diffusion import DIFFUSION, latent_batch, tiny_dit
from support.zoo import shrunk_model, token_batch

from meshwright.api.preview import preview
from meshwright.layout.mesh import Mesh
from meshwright.planner import elimination, solver
from meshwright.planner.elimination import Elimination
from meshwright.planner.objective import End, Link, Objective
from meshwright.planner.relaxation import proven_cheapest


def drawn(seed, units=6):
    """Some units have one choice, read a value twice, or read their own."""
    rng = np.random.default_rng(seed)
    costs = [rng.random(rng.integers(1, 5)) for _ in range(units)]

    def end(placements):
        unit = int(rng.integers(units))
        return End(unit, rng.integers(placements, size=len(costs[unit])))

    links = []
    for _ in range(units + 2):
        given, wanted = rng.integers(1, 4, 2)
        readers = [end(wanted) for _ in range(rng.integers(1, 4))]
        links.append(Link(end(given), readers, rng.random((given, wanted))))
    return Objective(costs, links)


def cost(objective, picks):
    total = sum(costs[pick] for costs, pick in zip(objective.costs, picks, strict=True))
    for writer, readers, conversions in objective.links:
        wanted = {reader.placements[picks[reader.unit]] for reader in readers}
        total += sum(conversions[writer.placements[picks[writer.unit]], q] for q in wanted)
    return total


def least(objective):
    everything = itertools.product(*(range(len(costs)) for costs in objective.costs))
    return min(cost(objective, picks) for picks in everything)


def test_one_pass_and_the_linear_program_find_the_cheapest():
    proven = 0
    for objective in map(drawn, range(30)):
        cheapest = pytest.approx(least(objective))
        assert cost(objective, Elimination(objective).in_one_pass()) == cheapest
        if (picks := proven_cheapest(objective)) is not None:
            proven += 1
            assert cost(objective, picks) == cheapest
    assert proven > 15


def test_the_linear_program_gives_no_answer_that_it_has_rounded():
    both, unless_different = np.arange(2), np.eye(2)
    links = [Link(End(u, both), [End((u + 1) % 3, both)], unless_different) for u in range(3)]
    assert proven_cheapest(Objective([np.zeros(2)] * 3, links)) is None


def test_many_readers_pay_once_for_the_conversion_that_they_share():
    """Each of 80 would rather read the value whole, but none would pay for that alone."""
    both = np.arange(2)
    link = Link(End(0, np.array([0])), [End(u, both) for u in range(1, 81)], np.array([[0, 50.0]]))
    objective = Objective([np.zeros(1), *[np.array([1.0, 0])] * 80], [link])
    assert Elimination(objective).in_one_pass() == [0, *[1] * 80]


def test_rounds_keep_to_the_limit_and_improve_on_the_first(monkeypatch):
    sums, eliminate = [], elimination._Tables._eliminate

    def counting(tables, variable):
        sums.append(np.prod([tables.sizes[v] for v in tables.neighbours[variable]]))
        eliminate(tables, variable)

    monkeypatch.setattr(elimination._Tables, "_eliminate", counting)
    monkeypatch.setattr(elimination, "_LARGEST_FIRST_SUM", 16)
    monkeypatch.setattr(elimination, "_LARGEST_SUM", 64)
    objective = drawn(0, units=100)
    assert Elimination(objective).in_one_pass() is None
    picks = Elimination(objective).in_rounds()
    assert picks == Elimination(objective).in_rounds()
    assert max(sums) <= 64
    monkeypatch.setattr(elimination, "_MOST_ROUNDS", 1)
    assert cost(objective, picks) < cost(objective, Elimination(objective).in_rounds())


@pytest.mark.parametrize(
    "name",
    ["llama", *(pytest.param(n, marks=pytest.mark.slow) for n in ("gpt2", "mixtral", "DiT"))],
)
def test_a_transformer_has_a_proven_cheapest_plan_which_rounds_come_near(name, monkeypatch):
    objectives = []
    monkeypatch.setattr(solver, "Elimination", lambda o: objectives.append(o) or Elimination(o))
    monkeypatch.setattr("meshwright.planner.cache.CachedPlan.recall", lambda entry: None)
    mesh = Mesh.of({"dp": 2, "tp": 2})
    if name == "DiT":
        preview(tiny_dit(), latent_batch(), mesh, **DIFFUSION)
    else:
        preview(shrunk_model(name), token_batch(), mesh)
    on_dp, on_tp = objectives
    cheapest = cost(on_dp, proven_cheapest(on_dp))
    assert cost(on_dp, Elimination(on_dp).in_one_pass()) == pytest.approx(cheapest)
    assert sum(map(len, on_tp.costs)) <= solver._MOST_RELAXED_CHOICES
    cheapest = cost(on_tp, proven_cheapest(on_tp))
    assert cost(on_tp, Elimination(on_tp).in_rounds()) < 1.03 * cheapest
