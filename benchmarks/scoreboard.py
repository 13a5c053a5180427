"""Every language model of transformers, shrunk, against one device on two meshes.

    python benchmarks/scoreboard.py FOLDER [--write] [KIND | KIND:ARCHITECTURE ...]

The kinds are `causal`, `image` and `seq2seq`. Each result is kept in FOLDER, and is not found again
unless its architecture is named. `--write` puts the tables into docs/scoreboard.md. The
variable JOBS limits how many processes run at once.
"""

import json
import os
import re
import signal
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
MESHES = {"dp2 x tp2": {"dp": 2, "tp": 2}, "tp2 x pp2": {"pp": 2, "tp": 2}}
MOST_PARAMETERS, SECONDS, TOLERANCE = 30e6, 240, 1e-4
DIVIDED = 0.4
"""The most of one device's matrix work that a rank of four may have."""
MARK = "<!-- scoreboard -->"
KINDS = {
    "causal": ("Causal language models", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"),
    "image": ("Image-text-to-text models", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"),
    "seq2seq": ("Sequence-to-sequence models", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"),
}


def one_device(name):
    """The model's maker, its batches and its record; or why there is nothing to compare with."""
    import torch
    from support import multimodal, zoo
    from support.compare import on_one_device

    kind, _, architecture = name.partition(":")
    makers = (
        zoo.shrunk_model,
        multimodal.vision_language_model,
        multimodal.sequence_to_sequence_model,
    )
    make_model = partial(dict(zip(KINDS, makers))[kind], architecture)
    with torch.device("meta"):
        count = sum(weight.numel() for weight in make_model().parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it has {count:,} parameters when shrunk")
    batch = zoo.token_batch(4, 16, ragged=True) if kind == "causal" else multimodal.sequence_batch()
    if kind == "image":
        try:
            batch = multimodal.image_batch(make_model(), (2, 0, 1, 3))
        except ValueError:  # Some take just one image for each row.
            batch = multimodal.image_batch(make_model(), (1, 1, 1, 1))
    first = on_one_device(make_model, [batch])
    if not torch.tensor([*first.losses, *first.norms]).isfinite().all():
        raise ValueError("its loss or its gradient is not finite")
    return make_model, [batch], first


def matrix_work(program, buckets):
    from meshwright.ir.flops import multiply_adds
    from meshwright.program.program import Accumulate, Compute

    total, shapes_of = 0, {n: m.shape for bucket in buckets for n, m in bucket.members.items()}
    for instruction in (step.instruction for step in program.steps):
        for node in instruction.graph.nodes if isinstance(instruction, Compute) else ():
            shapes = [tensor.shape for tensor in node.call.inputs]
            total += multiply_adds(node.call.name, shapes, node.outputs[0].shape)
        if isinstance(instruction, Accumulate) and instruction.left:
            total += instruction.left.numel * shapes_of[instruction.parameter][-1]
    return total


def on_a_mesh(sizes, make_model, batches, expected, whole):
    from support.compare import assert_same_run, on_mesh

    from meshwright.errors import MeshwrightError
    from meshwright.job.simulator import simulate

    def script(mesh):
        def look(run):
            return matrix_work(
                run._engine.compiled()[1], [s.bucket for s in run._updater.store.storages]
            )

        return on_mesh(mesh, make_model, batches, look=look, micro_batches=sizes.get("pp", 1))

    try:
        records = simulate(sizes, script)
        assert_same_run(records, expected, TOLERANCE)
    except MeshwrightError as error:
        return {"failure": f"refused: {error}"}
    except AssertionError as error:
        return {"failure": f"DIFFERS: {error}"}
    except Exception as error:
        return {"failure": f"CRASHES: {error!r}"}
    return {"share": max(record.seen for record in records) / whole()}


def judge(folder, architecture):
    import torch
    import transformers

    from meshwright.api.preview import preview
    from meshwright.layout.mesh import Mesh
    from meshwright.strategy import Strategy

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    signal.alarm(SECONDS)
    path, found = folder / f"{architecture}.json", {}
    path.write_text(json.dumps({"skipped": "its process was ended"}))
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            make_model, batches, expected = one_device(architecture)
        except Exception as error:
            path.write_text(json.dumps({"skipped": str(error)}))
            return
        path.write_text(
            json.dumps({name: {"failure": f"not done in {SECONDS} s"} for name in MESHES})
        )

        def whole(known=[]):  # noqa: B006
            if not known:
                alone = preview(
                    make_model(), batches[0], Mesh.of({"dp": 1}), strategy=Strategy(compile=False)
                )
                known.append(matrix_work(*alone.ranks[0][:2]))
            return known[0]

        for name, sizes in MESHES.items():
            found[name] = on_a_mesh(sizes, make_model, batches, expected, whole)
    fallen = (re.match(r"aten\.(\w+).* no sharding rule", str(each.message)) for each in caught)
    found["replicated"] = sorted({match[1] for match in fallen if match})
    found["coupled"] = [str(each.message) for each in caught if "couples" in str(each.message)][:1]
    path.write_text(json.dumps(found))


def in_a_process(folder, architecture):
    process = get_context("fork").Process(target=judge, args=(folder, architecture))
    process.start()
    process.join()


def table(results):
    rows, passed = [], 0
    for name, found in results.items():
        if "skipped" in found:
            continue
        meshes = [found[mesh] for mesh in MESHES]
        passed += all(mesh.get("share", 1) <= DIVIDED for mesh in meshes)
        cells = [f"{mesh['share']:.2f}" if "share" in mesh else "fails" for mesh in meshes]
        failure = next((mesh["failure"] for mesh in meshes if "failure" in mesh), "")
        if not failure and any(mesh["share"] > DIVIDED for mesh in meshes):
            failure = "right, but the work is not well divided"
        if not failure and found.get("coupled"):
            failure = "right, but it runs as one micro-batch"
        reason = re.split(r"\. [A-Z]|\n", failure)[0].replace("|", "/")
        cells = [name.partition(":")[2], *cells, ", ".join(found.get("replicated", ())), reason]
        rows.append(f"| {' | '.join(cells)} |")
    head = f"| Architecture | {' | '.join(MESHES)} | Run whole | Note |\n|---|---|---|---|---|"
    summary = (
        f"Of {len(results)} architectures, {len(rows)} train on one device when shrunk. "
        f"**{passed} of those match it on both meshes, with the work divided.**"
    )
    return "\n".join((summary, "", head, *rows)) + "\n"


def main(folder, *arguments):
    import torch._dynamo  # noqa: F401, once for all processes
    import transformers.modeling_utils
    from transformers.models.auto import modeling_auto

    import meshwright.api.distribute  # noqa: F401

    with suppress(ImportError):
        import scipy.optimize  # noqa: F401
    folder, named = Path(folder), [name for name in arguments if ":" in name]
    folder.mkdir(parents=True, exist_ok=True)
    kinds = [kind for kind in KINDS if any(a.startswith(kind) for a in arguments)] or KINDS
    known = [f"{kind}:{name}" for kind in kinds for name in getattr(modeling_auto, KINDS[kind][1])]
    wanted = named or [name for name in known if not (folder / f"{name}.json").exists()]
    with ProcessPoolExecutor(
        int(os.environ.get("JOBS", os.cpu_count())), get_context("fork")
    ) as pool:
        list(pool.map(partial(in_a_process, folder), wanted))
    text = f"These results are for transformers {transformers.__version__}.\n"
    for kind in kinds:
        names = sorted(name for name in named or known if name.startswith(kind))
        results = {name: json.loads((folder / f"{name}.json").read_text()) for name in names}
        text += f"\n## {KINDS[kind][0]}\n\n{table(results)}"
    if "--write" in arguments:
        page = ROOT / "docs" / "scoreboard.md"
        page.write_text(f"{page.read_text().partition(MARK)[0]}{MARK}\n{text}")
    print(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
