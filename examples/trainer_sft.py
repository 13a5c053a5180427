"""TRL's SFTTrainer on a mesh. It needs `pip install ".[trainer]"`.

torchrun --nproc-per-node 4 examples/trainer_sft.py [model] [--no-compile]
"""

import sys

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import meshwright as mw


class MeshSFTTrainer(mw.MeshTrainer, SFTTrainer):
    pass


mesh = mw.init_mesh(dp=2, tp=2)
names = [word for word in sys.argv[1:] if not word.startswith("--")]
sums = [
    {"prompt": f"What is {a} plus {b}?", "completion": f" It is {a + b}."}
    for a in range(8)
    for b in range(8)
]
data = Dataset.from_list(sums).train_test_split(test_size=8, seed=0)

trainer = MeshSFTTrainer(
    model=names[0] if names else "HuggingFaceTB/SmolLM2-135M",
    args=SFTConfig(
        "sft-run",
        per_device_train_batch_size=4,  # the global batch, on any mesh
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        learning_rate=3e-4,
        logging_steps=1,
        eval_strategy="epoch",
        use_cpu=mesh.device.type == "cpu",
    ),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    mesh=mesh,
    strategy=mw.Strategy(sharding_stage=1, compile="--no-compile" not in sys.argv),
)
trainer.train()
trainer.save_model("sft-run/model")
