"""Every rank takes each parallel run through its steps, while rank 0 judges them one by one."""

import dataclasses
import gc
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping

import torch

from meshwright.errors import (
    CaptureError,
    InputError,
    MeshwrightWarning,
    UnsupportedError,
)
from meshwright.job.process_mesh import ProcessMesh
from meshwright.planner.plan import Plan
from meshwright.semi_auto.default_mesh import get_mesh, set_mesh
from meshwright.verification.activations import recording_activations
from meshwright.verification.case import Case
from meshwright.verification.findings import ONE_DEVICE, Difference, RunRecord
from meshwright.verification.judge import Judge
from meshwright.verification.parallel_runs import start_parallel_run
from meshwright.verification.reference import highest_precision, train_alone
from meshwright.verification.report import Report

Progress = Callable[[str, int], None]
"""Is given the name of a run, and the steps of it that are done."""

_TRACED = ("metric", "loss", "gradient", "buffer")
_BLUNT = 0.25


def compare(case: Case, mesh: ProcessMesh, runs: Mapping[str, bool], progress: Progress) -> Report:
    """Every rank calls this. `runs` says for each whether it is an error if it cannot be had."""
    default = get_mesh()
    set_mesh(mesh)
    try:
        return _Comparison(case, mesh, progress).report(runs)
    finally:
        set_mesh(default)


class _Comparison:
    def __init__(self, case: Case, mesh: ProcessMesh, progress: Progress) -> None:
        self._case, self._mesh, self._progress = case, mesh, progress
        self._transport = mesh.transport
        self._exact: torch.dtype | None = None
        self._plan: Plan | None = None
        self._has_stepped = False

    def report(self, runs: Mapping[str, bool]) -> Report:
        case, transport, records, notes = self._case, self._transport, list[RunRecord](), []
        for name, is_required in runs.items():
            try:
                record = self._follow(name, case)
            except (UnsupportedError, CaptureError) as error:
                has_ours = any(record.name != "manual" for record in records)
                if is_required or self._has_stepped or (not has_ours and name == list(runs)[-1]):
                    raise
                notes.append(f"There is no {name} run: {error}")
                continue
            found = transport.broadcast_object(record.first_difference)
            if (
                found is not None
                and found.kind in _TRACED
                and name != "manual"
                and not case.accumulate
            ):
                record.first_difference = self._traced(found)
            records.append(record)
        report = None
        with transport.failing_together():
            if not transport.rank:
                self._progress(ONE_DEVICE, 0)
                curves = [RunRecord(ONE_DEVICE, *train_alone(case, transport))]
                if self._exact == torch.float64 or case.strategy.precision != "fp32":
                    name = f"{ONE_DEVICE}, {'fp64' if self._exact == torch.float64 else 'fp32'}"
                    curves.append(RunRecord(name, *train_alone(case, transport, self._exact)))
                notes += dict.fromkeys(note for each in records for note in self._limits(each))
                sizes, plan = self._mesh.grid.sizes, str(self._plan or "")
                report = Report(sizes, case.strategy, curves, records, plan, tuple(notes))
        shared = transport.broadcast_object(report)
        assert shared is not None
        return shared

    def _follow(self, name: str, case: Case, is_trace: bool = False) -> RunRecord:
        """Take one run through all steps. Only rank 0's record holds anything."""
        transport, label = self._transport, f"tracing {name}" if is_trace else name
        self._progress(label, 0)
        self._has_stepped = False
        if not transport.rank:
            gc.collect()  # the run before
        run, judge = start_parallel_run(name, case, self._mesh), None
        if not is_trace:
            self._plan = run.plan or self._plan
        ranks, branch = transport.gather_object(run.start()), case.branch()
        with transport.failing_together():
            if ranks:
                self._exact = self._exact or highest_precision(case, transport)
                plan = run.plan and self._plan
                judge = Judge(case, self._mesh, name, plan, self._exact)
                judge.start(ranks)
        for step in range(1, len(case.batches) + 1):
            if transport.largest(judge is not None and not judge.is_finite)[0]:
                break
            with branch.entered():
                ranks = transport.gather_object(run.step(step))
            with transport.failing_together():
                if judge is not None:
                    judge.step(step, ranks)
            self._progress(label, step)
            self._has_stepped = True
        return judge.record if judge else RunRecord(name)

    def _traced(self, found: Difference) -> Difference:
        """Run as far as the difference again, looking at each module, for an earlier one."""
        case = dataclasses.replace(self._case, batches=self._case.batches[: found.step])
        try:
            with warnings.catch_warnings(action="ignore", category=MeshwrightWarning):
                earlier = self._follow(
                    found.run, recording_activations(case), is_trace=True
                ).first_difference
        except InputError:
            return found
        return earlier if earlier and earlier.kind in ("input", "output") else found

    def _limits(self, record: RunRecord) -> Iterator[str]:
        """What this verification could not see."""
        steps = len(self._case.batches)
        if record.skipped == steps and record.first_difference is None:
            raise InputError(
                f"all {steps} steps overflowed in fp16, so no gradient could be compared. Give "
                "more steps, or a lower loss_scale."
            )
        if record.skipped:
            yield f"{record.skipped} steps overflowed in fp16. Their gradients are not compared."
        if self._exact == torch.float32:
            yield "The model does not run alike in fp64, so the reference is in fp32."
        gradients = record.checks("gradient")
        if idle := [check.tensor for check in gradients if check.tensor not in record.moved]:
            yield (
                f"{len(idle)} gradients were zero at every step, {idle[0]} among them, so a fault "
                "in them could not show. More steps may reach them."
            )
        if gradients and statistics.median(c.tolerance for c in gradients) > _BLUNT:
            yield (
                f"Rounding alone moves the gradients so far that over {_BLUNT:.0%} is tolerated, "
                "so a fault could hide in them."
                + " Verify the same layout in bf16 too."
                * (self._case.strategy.precision == "fp8")
            )
