"""Jobs that end where sends are buffered, and hang under NCCL. The simulator refuses them."""

import pytest
import torch
from support.compare import check
from support.small import Mlp, mse, vectors

from meshwright.comm.transport import Collective
from meshwright.errors import DeadlockError
from meshwright.job.simulator import _SimulatedTransport, simulate

ONE = ((1,),)


def play(*scripts):
    """Each rank's words start an exchange, or `wait` for all that it has started."""

    def script(mesh):
        transport, waits = mesh.transport, []
        everyone = tuple(range(len(scripts)))
        transport.open_groups([everyone])
        for word in [*scripts[transport.rank].split(), "wait"]:
            peer = (int(word[-1]),) if word[-1].isdecimal() else ()
            if word == "wait":
                while waits:
                    waits.pop(0)()
            elif word == "share":
                transport.all_gather_object(None)
            elif word == "start_largest":
                waits.append(transport.start_largest(1))
            else:
                exchange = {
                    "send": Collective("transfer", peer, (), ONE, ()),
                    "receive": Collective("transfer", (), peer, (), ONE),
                    "swap": Collective("transfer", peer, peer, ONE, ONE),
                    "sum": Collective.all_reduce(everyone, (1,)),
                    "gather": Collective("all_gather", everyone, everyone, ONE, ONE * len(scripts)),
                }[word.rstrip("012")]
                tensors = [torch.ones(1)] * len(exchange.sent)
                waits.append(transport.start(exchange, tensors, torch.float32))
        return "ended"

    return simulate({"dp": len(scripts)}, script)


@pytest.mark.parametrize(
    "scripts",
    [
        ("send1 receive1", "receive0 send0"),
        ("swap1", "swap0"),
        ("send1 wait sum", "receive0 send2 sum", "receive1 sum"),
        ("start_largest sum", "sum start_largest"),
        ("start_largest send1 wait", "receive0 wait start_largest"),
    ],
)
def test_what_nccl_can_run_ends(scripts):
    assert play(*scripts) == ["ended"] * len(scripts)


@pytest.mark.parametrize(
    ("scripts", "message"),
    [
        (("send1 wait receive1", "send0 wait receive0"), "hangs:\n  rank 0 is in the transfer"),
        (("send1 receive1", "send0 receive0"), "once a launch waits for the device"),
        (("sum gather", "gather sum"), "hangs:\n  rank 0 is in the all_reduce"),
        (("send1 wait share", "share receive0"), "hangs:(.|\n)*rank 1 is in the share"),
        (("send1 send2", "receive0", ""), "hangs:(.|\n)*to rank 2"),
        (("send2 send1", "receive0 wait send2", "receive1 wait receive0"), "hangs:"),
    ],
    ids=[
        "send, send",
        "send, send, not awaited",
        "collectives in two orders",
        "a send before an agreement",
        "a send that nobody receives",
        "a send behind another",
    ],
)
def test_what_nccl_cannot_run_is_refused(scripts, message):
    with pytest.raises(DeadlockError, match=message):
        play(*scripts)


def test_an_agreement_meets_only_its_own_kind():
    def script(mesh):
        transport = mesh.transport
        return transport.largest(1) if transport.rank else transport.start_largest(1)()

    with pytest.raises(DeadlockError, match="largest"):
        simulate({"dp": 2}, script)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_a_send_send_hang_that_is_planted_in_a_pipeline_fails_its_test(mode, monkeypatch):
    """Each stage posts its receives only when it needs them, so that under 1F1B both send first."""

    def receiving_late(self, collective, tensors, dtype, **options):
        if collective.kind == "transfer" and not collective.to:
            return lambda: start(self, collective, tensors, dtype, **options)()
        return start(self, collective, tensors, dtype, **options)

    start, options = _SimulatedTransport.start, {"loss_fn": mse, "micro_batches": 4, "mode": mode}
    check({"pp": 2}, Mlp, vectors(1), **options)
    monkeypatch.setattr(_SimulatedTransport, "start", receiving_late)
    monkeypatch.setattr("meshwright.dynamic.lockstep.FIRST_STEPS", 0)  # whose stages take turns
    with pytest.raises(DeadlockError, match=r"from rank 0 to rank 1(.|\n)*from rank 1 to rank 0"):
        check({"pp": 2}, Mlp, vectors(1), **options)
