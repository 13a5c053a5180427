"""Chooses a layout: it estimates all candidates, and predicts the best few from their Programs."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from meshwright.errors import InputError, MeshError
from meshwright.ir.text import format_bytes
from meshwright.layout.mesh import format_sizes
from meshwright.predict.block_costs import BlockCosts
from meshwright.predict.candidates import Candidate, SearchSpace
from meshwright.predict.estimate import Estimate, estimate
from meshwright.predict.prediction import AS_FAST, Prediction
from meshwright.predict.text import comparison
from meshwright.strategy import Strategy

Predict = Callable[[Mapping[str, int], Strategy], Prediction]

_SHOWN = 4
_MOST_TRIES = 12
_ROOM = 0.01
"""Among equally fast layouts, a less simple one must leave this share of a device more free."""
_PROMISE = 1.1
"""A estimate that is this much faster than all finalists is worth one more."""
_HOPEFUL = 1.1
"""A estimate that is this much too large may still fit."""
_MOST_DEVICES = 1 << 17


class NothingFitsError(InputError):
    pass


@dataclass(frozen=True, eq=False)
class Search:
    """The best layouts, the chosen one first. It prints as a table.

    Attributes:
        considered: How many were estimated.
        too_large: How many of those would not fit.
    """

    predictions: tuple[Prediction, ...]
    considered: int = 1
    too_large: int = 0

    @property
    def mesh(self) -> dict[str, int]:
        """The sizes for `init_mesh`."""
        return dict(self.predictions[0].mesh)

    @property
    def strategy(self) -> Strategy:
        return self.predictions[0].strategy

    @property
    def step_seconds(self) -> float:
        return self.predictions[0].step_seconds

    @property
    def peak_memory_bytes(self) -> int:
        return self.predictions[0].peak_memory_bytes

    def __str__(self) -> str:
        return comparison(self.predictions)


class Searcher:
    """`finalists` is how many layouts get a Program of their own, once one of them fits."""

    def __init__(
        self, space: SearchSpace, blocks: BlockCosts, predict: Predict, finalists: int
    ) -> None:
        self._space, self._blocks, self._finalists = space, blocks, finalists
        self._predict, self._usable = predict, blocks.hardware.usable_bytes

    def best(self, devices: int) -> Search:
        estimates = self._estimates(devices)
        if not estimates:
            raise MeshError(self._no_layout(devices))
        found = self._predictions(estimates, self._finalists)
        if not found[0].fits:
            raise NothingFitsError(self._nothing_fits(devices, found[0]))
        too_large = sum(each.memory > self._usable for each in estimates.values())
        return Search(tuple(found[:_SHOWN]), len(estimates), too_large)

    def _estimates(self, devices: int) -> dict[Candidate, Estimate]:
        degree = self._space.strategy.sharding_degree
        return {c: estimate(c, self._blocks, degree) for c in self._space.candidates(devices)}

    def _predictions(self, estimates: dict[Candidate, Estimate], wanted: int) -> list[Prediction]:
        """Those that fit come first, by speed, and then the others by size."""
        found: dict[Candidate, Prediction] = {}
        errors: dict[tuple[object, ...], float] = {}

        def memory(layout: Candidate) -> float:
            """The estimate, corrected by how far off that of the most similar layout was."""
            known = (errors[key] for key in _kinds(layout) if key in errors)
            return estimates[layout].memory * next(known, 1)

        while len(found) < _MOST_TRIES:
            fitting = [layout for layout, prediction in found.items() if prediction.fits]
            left = [layout for layout in estimates if layout not in found]
            hopeful = [layout for layout in left if memory(layout) <= self._usable]
            if fitting and len(found) >= wanted:
                best = min(found[layout].step_seconds for layout in fitting)
                hopeful = [
                    layout for layout in hopeful if estimates[layout].seconds * _PROMISE < best
                ]
            if fitting and (len(found) > wanted or not hopeful):
                break
            if hopeful:
                # The best of a few meshes first, since those differ most.
                meshes = {layout.sizes for layout in fitting}
                others = [c for c in hopeful if c.sizes not in meshes and len(found) < _SHOWN - 1]
                # Whether to send tokens to experts or weights to tokens is the hardest to estimate.
                kinds = {layout.ep > 1 for layout in fitting}
                others = [c for c in others if (c.ep > 1) not in kinds] or others
                layout = self._best(others or hopeful, lambda c: (estimates[c].seconds, memory(c)))
            elif left and not (found and min(map(memory, left)) > _HOPEFUL * self._usable):
                layout = min(left, key=lambda c: (memory(c), estimates[c].seconds))
                if found and memory(layout) >= min(p.peak_memory_bytes for p in found.values()):
                    break
            else:
                break
            found[layout] = self._predict(layout.mesh(), layout.strategy(self._space.strategy))
            ratio = found[layout].peak_memory_bytes / estimates[layout].memory
            errors |= dict.fromkeys(_kinds(layout), ratio)

        ranked, fitting = [], [c for c in estimates if c in found and found[c].fits]
        while fitting:
            ranked.append(
                self._best(fitting, lambda c: (found[c].step_seconds, found[c].peak_memory_bytes))
            )
            fitting.remove(ranked[-1])
        large = (prediction for prediction in found.values() if not prediction.fits)
        return [*map(found.__getitem__, ranked), *sorted(large, key=lambda p: p.peak_memory_bytes)]

    def _best(
        self, layouts: list[Candidate], cost: Callable[[Candidate], tuple[float, float]]
    ) -> Candidate:
        """By seconds, then by bytes, and then by simplicity, which is the order of the list."""
        costs = {layout: cost(layout) for layout in layouts}
        slowest = min(seconds for seconds, _ in costs.values()) * (1 + AS_FAST)
        sizes = {layout: size for layout, (seconds, size) in costs.items() if seconds <= slowest}
        largest = min(sizes.values()) + _ROOM * self._usable
        return next(layout for layout, size in sizes.items() if size <= largest)

    def _no_layout(self, devices: int) -> str:
        space = self._space
        fixed = [*filter(None, [format_sizes(space.axes)])]
        others = (
            key for key in ("pipeline_cuts", "sharding_degree") if getattr(space.strategy, key)
        )
        fixed += [
            f"{key}={getattr(space.strategy, key)}" for key in (*sorted(space.fixed), *others)
        ]
        return (
            f"no layout of {devices} devices has {', '.join(fixed)}, with tp inside a host and at "
            f"most {space.most_stages} pipeline stages. Fix less, or give other devices."
        )

    def _nothing_fits(self, devices: int, smallest: Prediction) -> str:
        text = f"no layout fits {devices} devices. The smallest, {smallest.flags()}, "
        text += f"{smallest.shortfall()}."
        strategy = self._space.strategy
        is_offloading = strategy.offload_optimizer or strategy.offload_activations
        if self._blocks.hardware.device != "cpu" and not is_offloading:
            text += " With --offload-optimizer or --offload-activations, it would need less."
        for count in itertools.islice(self._enough(devices), 3):
            best = self._predictions(self._estimates(count), 1)[0]
            if best.fits:
                return f"{text} The fewest devices that would do are {count}, with {best.flags()}."
        return (
            f"{text} More devices would not help. Give shorter sequences, fix less of the layout, "
            f"or take devices with more than {format_bytes(self._usable)}."
        )

    def _enough(self, devices: int) -> Iterator[int]:
        """The counts above `devices` whose estimates fit: any within a host, then whole hosts."""
        host, degree = self._space.devices_per_host, self._space.strategy.sharding_degree
        unit = 1
        for size in (*self._space.axes.values(), degree or 1):
            unit *= size

        def fits(count: int) -> bool:
            layouts = self._space.candidates(count)
            return any(estimate(c, self._blocks, degree).memory <= self._usable for c in layouts)

        ceiling = host * unit
        while ceiling <= devices or not fits(ceiling):
            if ceiling > _MOST_DEVICES:
                return
            ceiling *= 2
        start = max(devices, ceiling // 2 if ceiling > host * unit else 0) + 1
        for count in range(start, 2 * ceiling + 1):
            if (count <= host or count % host == 0) and fits(count):
                yield count


def _kinds(layout: Candidate) -> list[tuple[object, ...]]:
    """Ever wider classes of layouts whose estimates err alike."""
    rough = (layout.schedule, layout.recompute)
    return [(*rough, *layout.sizes, layout.sharding_stage), rough]
