"""What the batches of one update must have in common, to be weighted as one batch."""

import math
from collections.abc import Sequence
from typing import Any

from meshwright.api.accumulation.probes import Survey, differing_sites
from meshwright.api.accumulation.rewrite import Rewritten
from meshwright.api.accumulation.sites import Site, Sites, refusal
from meshwright.api.call import RunCall
from meshwright.api.trees import map_leaves
from meshwright.layout.placement import Split


def differs_without_rows(name: str) -> Exception:
    return refusal(
        f"{name} differs between them, and is not a tensor with one entry for each row",
        "Give them all the same one (for a count, the total over all of them)",
    )


def tensors_with_rows(calls: Sequence[RunCall]) -> frozenset[str]:
    """The rest of the batches is that of the one batch too, so they must agree about it."""
    first, *others = batches = [call.batch for call in calls]
    for name in sorted({n for batch in others for n in batch.parts.keys() ^ first.parts.keys()}):
        raise refusal(f"only some of them have {name}", "Give them all the same entries")
    numbers: list[dict[str, object]] = [{} for _ in batches]
    for batch, found in zip(batches, numbers):
        map_leaves(batch.tree, found.__setitem__)
    for path in dict.fromkeys(path for found in numbers for path in found):
        items = [found.get(path) for found in numbers]
        if any(isinstance(item, int | float) for item in items) and len(set(items)) > 1:
            raise differs_without_rows(f"batch.{path}")
    return frozenset(name for name in first.parts if all(b.has_rows(name) for b in batches))


def refuse_changed_inputs(sites: Sites) -> None:
    changed = {o.name for o in sites.captured.graph.outputs if o.kind == "update"}
    for each in (i for i in sites.inputs if i.name in changed and i.kind != "batch"):
        name = each.name if each.kind == "buffer" else "a tensor from outside the model"
        raise refusal(
            f"the step changes {name} and computes with it, so each batch would see another one",
            "Change it between the updates",
        )


def check_alike(surveys: Sequence[Survey], graphs: Sequence[Rewritten]) -> None:
    """All batches must have the same sums over their rows, and do the same with them."""

    def sums(survey: Survey, graph: Rewritten) -> dict[Any, object]:
        found: dict[Any, object] = {key: i.value.type for key, i in graph.totals.items()}
        found |= dict.fromkeys((*survey.sums.shared, *survey.sums.late), True)
        found |= {at: (found[at], power) for at, power in survey.powers.items()}
        for output in (o for o in graph.captured.graph.outputs if o.kind == "result"):
            placement, shape = graph.results[output.name], list(output.value.shape)
            if isinstance(placement, Split):
                shape[placement.dim : placement.dim + 1] = [-1]
            found[Site("result", "", "", output.name)] = placement, shape
        return found

    first, ours = surveys[0], sums(surveys[0], graphs[0])
    for survey, graph in zip(surveys[1:], graphs[1:]):
        theirs = sums(survey, graph)
        for key in (key for key in (*ours, *theirs) if ours.get(key) != theirs.get(key)):
            raise refusal(
                f"{key if isinstance(key, Site) else key[0]} has another shape or another meaning "
                "in some of them",
                "Pad them to one length",
            )
        for at, number in first.traced.numbers.items():
            other = survey.traced.numbers.get(at, number)
            if other != number and at[0] in first.sums.after_sums and at not in first.powers:
                raise refusal(
                    f"{at[0]} takes the number {number:g} in one of them and {other:g} in another",
                    "Divide by one count, such as `numel()` or `mask.sum()`",
                )


def check_reads(surveys: Sequence[Survey], rows: Sequence[int], name: str) -> None:
    """The Python has read the batch, so what differs between batches may come from their numbers.

    One batch would have one path, and one value for each number. A number that grows with the rows
    need not be a sum over them, as the larger of two counts is not, unless it is a size.
    """
    remedy = "Compute with the tensor itself, without `.item()` or `if`"
    first = surveys[0]
    for survey in surveys[1:]:
        for site in sorted(differing_sites(first.traced, survey.traced)):
            raise refusal(f"the step reads {name}, and only some of them compute {site}", remedy)
    for at in first.traced.numbers:
        numbers = [survey.traced.numbers[at] ** first.powers.get(at, 1) for survey in surveys]
        sizes = [(count, s.traced.sites.elements_before(at[0])) for count, s in zip(rows, surveys)]
        options = zip(*sizes) if at in first.powers else [[1] * len(surveys)]
        ratios = ([number / size for number, size in zip(numbers, each)] for each in options)
        if not any(all(math.isclose(r, each[0], rel_tol=1e-6) for r in each) for each in ratios):
            raise refusal(
                f"the step reads {name}, and {at[0]} takes a Python number that may come from it",
                remedy,
            )
