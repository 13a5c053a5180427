"""What the server of `forks` imports, so that none of its children has to."""

import gc
import importlib

for name in (
    *("torch._dynamo", "torch.distributed.pipelining", "torch.distributed.fsdp", "cloudpickle"),
    *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"),
    *("meshwright.cli.main", "meshwright.train.trainer.loop", "meshwright.train.tasks.pretraining"),
    *("meshwright.verification.from_config", "meshwright.bench.timing", "meshwright.api.to_static"),
    *("support.zoo", "pytest"),
):
    importlib.import_module(name)

gc.freeze()
gc.set_threshold(20_000)
