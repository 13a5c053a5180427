"""Twenty steps of each fine-tuning task are those of TRL's trainer on the same examples."""

import pytest
import torch
from support import chats
from train.in_process import logged, train
from transformers import AutoModelForCausalLM, AutoTokenizer

from meshwright.data.samples import shuffled
from meshwright.train.tools.export import export_run

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

COUNT, ROWS, LR, EPSILON = 40, 4, 3e-4, 1e-5
MARKED = chats.TEMPLATE.replace(
    "{{ m.role + '\n' + m.content }}<|im_end|>",
    "{{ m.role + '\n' }}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}",
)


def in_trl(kind, config, folder, rows, out, **options):
    """Two epochs in our order. TRL needs generation marks, and our run has none."""
    ordered = [rows[index] for epoch in (0, 1) for index in shuffled(COUNT, 0, epoch)]
    arguments = config(
        str(out),
        per_device_train_batch_size=ROWS,
        num_train_epochs=1,
        logging_steps=1,
        learning_rate=LR,
        lr_scheduler_type="constant",
        adam_epsilon=EPSILON,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        train_sampling_strategy="sequential",
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    trainer = kind(
        AutoModelForCausalLM.from_pretrained(folder),
        args=arguments,
        train_dataset=datasets.Dataset.from_list(ordered),
        processing_class=AutoTokenizer.from_pretrained(folder, chat_template=MARKED),
    )
    trainer.train()
    return trainer.model, trainer.state.log_history[:20]


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_the_losses_norms_and_weights_are_those_of_trl(task, tmp_path):
    folder, run = chats.write_chat_model(tmp_path / "model"), tmp_path / "run"
    names = {"loss": "loss", "grad_norm": "grad_norm"}
    if task == "sft":
        rows, classes = chats.conversations(COUNT), (trl.SFTTrainer, trl.SFTConfig)
        model, log = in_trl(*classes, folder, rows, tmp_path / "trl", assistant_only_loss=True)
    else:
        rows, classes = chats.preferences(COUNT, as_messages=False), (trl.DPOTrainer, trl.DPOConfig)
        model, log = in_trl(*classes, folder, rows, tmp_path / "trl")
        names |= {"reward_margin": "rewards/margins", "chosen_reward": "rewards/chosen"}
    keys = {"model": str(folder), "data": chats.write_rows(tmp_path / "data.jsonl", rows)}
    keys |= {"lr": LR, "adam_epsilon": EPSILON, "weight_decay": 0, "clip_grad_norm": 1}
    train(**keys, seq_len=None, epochs=2, batch_size=ROWS, out=run)
    for ours, theirs in names.items():
        wanted = [record[theirs] for record in log]
        assert logged(run, ours) == pytest.approx(wanted, rel=1e-4, abs=2e-5), ours
    export_run(run, tmp_path / "out")
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=2e-5)
