"""What supervised fine-tuning and DPO share: tokenizing examples, and packing where it is safe.

A step takes `batch_size` examples, packed or not and on any mesh. Only their arrangement in rows
follows the mesh, and that changes the order of sums and nothing else.
"""

from __future__ import annotations

import json
import math
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from meshwright.data.cache import Arrays, cached, cached_folder
from meshwright.data.chat import template_files
from meshwright.data.chat.encoding import Encoder, Tokens
from meshwright.data.chat.examples import Examples, write_examples
from meshwright.data.chat.packing import LONGEST_ROW, Packer
from meshwright.data.chat.reading import read_examples
from meshwright.data.chat.selection import Epochs, Selection
from meshwright.data.chat.templates import ChatTemplate, reads_the_date
from meshwright.data.corpus import TEST, TRAIN, VALIDATION
from meshwright.errors import InputError, warn
from meshwright.limits import check_limit
from meshwright.progress import reading_bar
from meshwright.train.config.run_config import RunConfig
from meshwright.train.tasks import splits
from meshwright.train.tasks.base import Batch, HeldOut, TaskData, Workload
from meshwright.train.tasks.finetuning_config import FinetuningConfig
from meshwright.train.tasks.language import LanguageTask
from meshwright.train.tasks.local_rows import ALL_ROWS, LocalRows

if TYPE_CHECKING:
    from meshwright.data.chat.collation import Collator
    from meshwright.models.isolation import Isolation
    from meshwright.train.tasks.example_steps import ExampleSteps

_LENGTH_WITHOUT_DATA, _SHORT_ANSWER = 128, 24
IS_CHAT = "use of a chat template"


class Finetuning(LanguageTask):
    """A subclass gives the loss, and `sides`: the number of sequences in an example."""

    takes_images = True
    has_manual_run = False
    random_inputs = "the examples"
    sides: int

    def __init__(self, config: RunConfig) -> None:
        assert isinstance(config.task_config, FinetuningConfig)
        self._keys = config.task_config
        super().__init__(config)

    @property
    def sample_tokens(self) -> int:  # type: ignore[override]
        """The mean over the examples."""
        if self._config.data.path is None:
            return self.sides * (self._keys.seq_len or _LENGTH_WITHOUT_DATA)
        return math.ceil(self._all.lengths.sum(1).mean())

    def read_data(self, own: LocalRows = ALL_ROWS) -> TaskData:
        config, examples, parts = self._config, self._all.examples, self._parts
        shares = (1, 1, 0) if self._keys.eval_data else splits.proportions(config, (1, 0, 0))
        evaluated = self._held_out(splits.evaluated_samples(config, shares, self.sample_tokens, 0))
        validation, test = map(evaluated.get, (VALIDATION, TEST))
        if not config.training.do_train:
            first = validation or test
            assert first is not None
            example = first.read(slice(config.eval_batch_size))
            return TaskData("", lambda step: example, {}, {}, validation, test, example=example)
        steps, tokenizer = self._steps, self._text_tokenizer
        identity = {
            "checksum of the training tokens": examples.checksum,
            "number of training examples": len(parts[TRAIN]),
            "number of test examples": len(parts[TEST]),
            IS_CHAT: examples.is_chat,
        }
        return TaskData(
            steps.summary(tokenizer.decode),
            steps.batch,
            identity,
            validation=validation,
            test=test,
            steps=steps.count,
            size=steps.size,
            example=steps.batch(steps.largest),
        )

    def workload(self) -> Workload:
        if self._config.data.path is None:
            return super().workload()
        steps = self._steps
        share = steps.mean_positions / steps.positions(steps.largest)
        return Workload(steps.batch(steps.largest), steps.count, steps.mean_tokens, share)

    def _held_out(self, counts: dict[int, int]) -> dict[int, HeldOut]:
        from meshwright.train.tasks.example_steps import held_out

        found = {}
        for part, count in counts.items():
            if examples := self._parts[part][: count or None]:
                found[part] = held_out(examples, self._collator)
            else:
                splits.explain_empty(self._config, part)
        return found

    @cached_property
    def _steps(self) -> ExampleSteps:
        from meshwright.train.tasks.example_steps import ExampleSteps

        keys, examples = self._config.training, self._parts[TRAIN]
        order = Epochs(len(examples), keys.batch_size, keys.seed)
        steps = ExampleSteps(examples, order, self._collator, self._keys.epochs, keys.steps)
        check_limit("the number of steps in those epochs", steps.count, "steps")
        return steps

    @cached_property
    def _all(self) -> Selection:
        if (path := self._config.data.path) is None:
            raise InputError(f"the task {self._config.training.task} has no data. Give --data.")
        return self._selection(path)

    @cached_property
    def _parts(self) -> list[Selection]:
        parts = self._all.split(splits.proportions(self._config, (1, 0, 0)))
        if self._keys.eval_data is not None and self._config.evaluation.do_eval is not False:
            parts[VALIDATION] = self._selection(self._keys.eval_data)
        return parts

    def _selection(self, path: Path) -> Selection:
        examples, source = self._tokenized(path), self.source
        if examples.largest_id >= source.vocab_size:
            raise InputError(
                f"the tokenizer gave the id {examples.largest_id}, but the model {source.name} has "
                f"a vocabulary of {source.vocab_size}. Name one that fits it with --tokenizer."
            )
        for note in examples.notes:
            warn(note)
        found = Selection.of(examples, self._keys.seq_len, str(path))
        longest = found.lengths.max()
        known = getattr(source.config.get_text_config(), "max_position_embeddings", None)
        if 0 < (limit := source.longest_sequence or known or 0) < longest:
            fact = f"{examples.longest_place} has {examples.lengths.max():,} tokens, and the model"
            remedy = f"Give --seq-len {limit} to cut longer examples."
            if source.longest_sequence:
                raise InputError(f"{fact} has positions for only {limit:,}. {remedy}")
            warn(f"{fact} was made for {limit:,}. {remedy}")
        return found

    def _tokenized(self, path: Path) -> Examples:
        """The first rank to come here tokenizes, and checks every row. The others wait for it."""
        keys, tokenizer, source = self._keys, self._text_tokenizer, self._template_source
        files, as_turns = keys.files(path), keys.chat_template is not None

        def write(folder: Path) -> None:
            encoder = Encoder(tokenizer, lambda: self._template, self._processor)
            with reading_bar("tokenizing", files) as progress:
                rows = read_examples(files, keys.data_format, keys.layouts, as_turns, progress)
                write_examples(folder, rows, encoder, len(tokenizer))

        described = (
            [str(file.absolute()) for file in files],  # Messages and paths of images name them.
            (self.sides, keys.data_format, as_turns, self._tokenizer.fingerprint, self._stops),
            (source, reads_the_date(source or "") and keys.template_date),
            self._processor and self._processor.to_json_string(),
        )
        return cached_folder("examples", described, write, Examples, files)

    @cached_property
    def _text_tokenizer(self) -> Any:
        from meshwright.models.tokenizer import PretrainedTokenizer

        if not isinstance(self._tokenizer, PretrainedTokenizer):
            raise InputError(
                "fine-tuning needs a tokenizer. Name one with --tokenizer NAME_OR_DIR."
            )
        return self._tokenizer.tokenizer

    @cached_property
    def _template_source(self) -> str | None:
        given = self._keys.chat_template
        return template_files.template_source(self._text_tokenizer, self._processor, given)

    @property
    def _stops(self) -> list[int]:
        configs = (self.source.config, self.source.config.get_text_config())
        ids = (template_files.listed_ids(getattr(each, "eos_token_id", None)) for each in configs)
        return sorted({id for own in ids for id in own})

    @cached_property
    def _template(self) -> ChatTemplate | None:
        if (source := self._template_source) is None:
            return None
        today = self._keys.template_date
        return template_files.chat_template(source, self._text_tokenizer, self._stops, today)

    def write_model_files(self, folder: Path) -> None:
        super().write_model_files(folder)
        if self._keys.chat_template is not None and self._template_source is not None:
            template_files.save_template(self._template_source, folder)
        tokenizer = self._text_tokenizer
        template = self._template if self._all.examples.is_chat else None
        end = tokenizer.get_vocab().get(template.end_of_turn if template else tokenizer.eos_token)
        if end is not None:
            template_files.stop_also_at(end, self.source.config, folder)

    @cached_property
    def _collator(self) -> Collator:
        from meshwright.data.chat.collation import Collator

        padding = self._text_tokenizer.pad_token_id or 0
        return Collator(
            self._packer(), padding * (padding < self.source.vocab_size), self._processor
        )

    def _packer(self) -> Packer:
        config, parts = self._config, [part for part in self._parts if len(part)]
        longest = max(int(part.lengths.max()) for part in parts)
        widest = max(int(part.lengths.sum(1).max()) for part in parts)
        row = min(max(widest, LONGEST_ROW), self.source.longest_sequence or math.inf)
        found = self._isolation(longest, int(row))
        obstacle = found.obstacle
        if any(part.has_images.any() for part in parts):
            obstacle = "the data has images"
        elif widest > row:
            obstacle = "the model has too few positions for the longest pair in one row"
        if not found.pads_exactly and config.training.batch_size * self.sides > 1:
            warn(
                "in this model, the outputs for an example depend on the length of its batch, as "
                "they do in transformers on one device."
            )
        if obstacle and self._keys.packing:
            warn(f"the examples are padded, and not packed: {obstacle}.")
        if obstacle or not self._keys.packing:
            return Packer(longest)
        if config.auto is not None:  # Short rows leave the search all ways to divide them.
            return Packer(widest, config.parallel.world_size)
        adapter, sizes = self.source.adapter, config.parallel.mesh
        rate = adapter.options.get("lora_dropout") if adapter else self._keys.lora_dropout
        has_dropout = bool(rate) or (found.is_random and not self.has_reference)
        pieces = sizes.get("dp", 1) * sizes.get("ep", 1) * config.strategy.micro_batches
        # Dropout draws by row and position, so then the rows must not follow the mesh.
        return Packer(int(row), pieces, has_dropout)

    def _isolation(self, longest: int, row: int) -> Isolation:
        import transformers

        from meshwright.models.causal_lm import auto_class
        from meshwright.models.isolation import Isolation, isolation_of

        def trial() -> Arrays:
            found = isolation_of(auto_class(self.source), self.source.config, longest, row)
            return [np.frombuffer(json.dumps(found).encode(), np.uint8)]

        model = transformers.__version__, self.source.config.to_json_string()
        return Isolation(*json.loads(bytes(cached("packing", (model, longest, row), trial)[0])))

    def rows_of(self, batch: Batch, together: int = 1) -> list[tuple[int, Batch]]:
        """The two sides of a pair stay together."""
        if self._all.has_images.any():
            return []
        return super().rows_of(batch, 1 if "position_ids" in batch else self.sides)

    def blank_batch(self, rows: int) -> Batch:
        """With no data to go by, every label counts."""
        batch = self.random_batch(rows, 0)
        return {**batch, "targets": batch["targets"].clamp(min=0)}

    def random_batch(self, rows: int, seed: int) -> Batch:
        """Examples of one length, whose second halves count."""
        from meshwright.data.chat.collation import Collator

        length = self._keys.seq_len or _LENGTH_WITHOUT_DATA
        shape = (rows, self.sides, length)
        ids = np.random.default_rng(seed).integers(self.source.vocab_size, size=shape)
        counted = np.arange(length) >= length // 2
        examples = [[Tokens(side, counted) for side in example] for example in ids]
        batch = Collator(Packer(length)).batch(examples)
        return {name: tensor for name, tensor in batch.items() if name != "attention_mask"}

    def shorter(self, tp: int) -> dict[str, int]:
        """Most examples keep the beginning of their first answer."""
        if self._config.data.path is None or self._all.has_images.any():
            return {}
        firsts = self._all.examples.first_counted.max(1)
        length = int(np.quantile(firsts, 0.5, method="higher")) + _SHORT_ANSWER
        return {"seq_len": length} if length < self._all.lengths.max() else {}
