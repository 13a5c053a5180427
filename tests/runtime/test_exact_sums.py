"""Sums in integers: they are right, and no order or cut of their terms changes a bit."""

import math
from fractions import Fraction

import pytest
import torch

from meshwright.job.simulator import simulate
from meshwright.runtime.exact_sums import FixedPoint, checksum, exact_norm, exact_total


def alone(function):
    return simulate({"dp": 1}, lambda mesh: function(mesh.transport))[0]


def spread(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * 10 ** (
        4 * torch.rand(shape, generator=generator)
    )


def test_a_total_is_exact_from_the_smallest_number_to_the_largest():
    for numbers in (spread(999).abs(), torch.tensor([0.0, 1e-45, 3e-39]), torch.tensor([3e38] * 9)):
        expected = float(sum(map(Fraction, numbers.tolist())))
        found = alone(lambda transport, numbers=numbers: exact_total([numbers], transport))
        assert found.item() == pytest.approx(expected, rel=1e-15, abs=0)
    for odd in (math.inf, math.nan):
        assert alone(lambda t, odd=odd: exact_total([torch.tensor([1.0, odd])], t)).isnan()


def test_a_norm_and_a_checksum_do_not_depend_on_the_shards():
    flat = spread(64 * 11)

    def both(mesh):
        mesh.transport.open_groups([mesh.grid.ranks])
        own = flat.view(-1, 64).tensor_split(mesh.transport.world_size)[mesh.rank].flatten()
        return exact_norm([own], mesh.transport).item(), checksum([(5, own)], mesh.transport)

    (found,) = {*simulate({"dp": 1}, both), *simulate({"dp": 3}, both)}
    assert found[0] == pytest.approx(flat.double().norm().item(), rel=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checksum_shows_any_one_bit_and_two_changes_that_cancel_in_a_sum(dtype):
    weights = spread(8).to(dtype)
    bits, variants = weights.view(torch.int32 if dtype.itemsize == 4 else torch.int16), [weights]
    for change in [(1 << bit,) for bit in range(8 * dtype.itemsize)] + [(1, -1)]:
        changed = bits.long() + torch.tensor([*change, *[0] * (8 - len(change))])
        variants.append(changed.to(bits.dtype).view(dtype))
    found = alone(lambda transport: {checksum([(6, each)], transport) for each in variants})
    assert len(found) == len(variants)


@pytest.mark.parametrize("size", [1e-25, 1e-6, 1.0, 1e12])
def test_the_scale_finds_terms_of_any_size_and_then_keeps_all_their_digits(size):
    terms, scale = spread(40, 100) * size, FixedPoint(torch.device("cpu"))

    def summed(transport, order):
        while True:
            scale.begin_step()
            total = torch.empty(100, dtype=torch.int64)
            for number, term in enumerate(terms[order]):
                scale.add(total, term, adds=number > 0)
            if scale.holds(transport):
                return scale.as_floats(total, torch.float32)

    found = alone(lambda t: [summed(t, torch.randperm(40)) for _ in range(3)])
    assert found[1].equal(found[2])
    torch.testing.assert_close(found[0], terms.double().sum(0).float(), rtol=2e-7, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_compiled_kernels_give_the_same_integers_and_see_what_is_not_finite(dtype):
    def summed(transport, compiles, terms):
        (scale := FixedPoint(torch.device("cpu"), compiles)).begin_step()
        total = torch.zeros(1100, dtype=torch.int64)
        for number, term in enumerate(terms):
            scale.add(total[64:1067], term, adds=number > 0)
        scale.holds(transport)
        return total.tolist(), scale.exponent, scale.as_floats(total, torch.float32).tolist()

    terms = (spread(3, 1003) / 1e4).to(dtype)
    assert alone(
        lambda transport: summed(transport, True, terms) == summed(transport, False, terms)
    )
    terms[1, 1002] = math.nan
    assert all(map(math.isnan, alone(lambda transport: summed(transport, True, terms))[2]))
