"""Context distillation: a document becomes an adapter by training, with no hypernetwork."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch

from ctx2lora.adapters.adapter import Adapter
from ctx2lora.adapters.text_files import TEMPLATE_FILE, TextFiles, shared_blob
from ctx2lora.checkpoints.generation_config import context_window
from ctx2lora.checkpoints.tokenizer.loading import stored_tokenizer
from ctx2lora.documents.chunking import token_ids
from ctx2lora.documents.distill.learner import Learner, target_scales
from ctx2lora.documents.distill.self_study import Lessons, SelfStudy, step_batches
from ctx2lora.documents.hypernet.hypernetwork import Model, loaded
from ctx2lora.documents.recipe import MAX_DOCUMENT_BYTES, MAX_DOCUMENT_TOKENS, Distillation, Recipe
from ctx2lora.documents.sections import pieces
from ctx2lora.documents.stacks import Stack
from ctx2lora.documents.student import Answer, Student
from ctx2lora.documents.teacher import Teacher
from ctx2lora.errors import Ctx2LoraError, prefixed, require_whole
from ctx2lora.io.locations import lasting_name
from ctx2lora.io.tables import checked_text

SECTION_TOKENS = 320
# So many have examples in memory, of about 30 MB each at a width of 1,000. A longer document trains
# alone.
SECTIONS_AT_ONCE = 64
# A CPU is no faster with more in one pass, which takes more memory.
ADAPTERS_A_CPU_PASS = 4
# An answer that began with thoughts would be cut off before its fact.
NO_THOUGHTS = {"enable_thinking": False}
Progress = Callable[[str], object]


def distill(
    model: Model,
    texts: Iterable[str],
    *,
    tokenizer: Any = None,
    teacher: Model | None = None,
    rank: int = Distillation.rank,
    questions: int = Distillation.questions,
    steps: int = Distillation.steps,
    learning_rate: float = Distillation.learning_rate,
    seed: int = Distillation.seed,
    batch_size: int = 8,
    progress: Progress | None = None,
) -> list[Adapter]:
    """An adapter for each text, with which the model answers as if the text were in its prompt.

    `model` and `teacher`, which writes the questions, are loaded models or names. `questions` and
    `steps` are for each section of a text. `batch_size` adapters train at once.

    The model is patched and otherwise left as it was. Do not train it meanwhile.
    """
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise Ctx2LoraError("texts must be a list; for one text, pass [text]")
    settings = Distillation(rank, questions, steps, learning_rate, seed)
    batch_size = require_whole("batch_size", batch_size)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    base = loaded(model, default_dtype(device), device)
    writer = None if teacher is None else loaded(teacher, "auto", base.device)
    tokenizer = _required_tokenizer(base) if tokenizer is None else tokenizer
    documents = {}
    for index, text in enumerate(texts):
        with prefixed(name := f"texts[{index}]"):
            documents[name] = split_into_sections(text, tokenizer, base.config)
    distiller = Distiller(base, tokenizer, writer, settings, progress or str)
    adapters = dict(distiller.run(documents.items(), len(documents), batch_size))
    return [adapters[name] for name in documents]


def default_dtype(device: torch.device) -> torch.dtype | str:
    """On most CPUs, PyTorch's backward pass of attention is several times slower in 16 bits."""
    return torch.float32 if device.type == "cpu" else "auto"


def split_into_sections(text: str, tokenizer: Any, config: Any) -> list[str]:
    """The sections that the teacher reads one at a time. It raises for a text that is unfit."""

    def count_tokens(part: str) -> int:
        return len(token_ids(tokenizer, part))

    if not (text := checked_text(text, "the document").strip()):
        raise Ctx2LoraError("the document is empty")
    if "\0" in text:
        raise Ctx2LoraError("the document is binary, not text")
    if len(text) > MAX_DOCUMENT_BYTES or count_tokens(text) > MAX_DOCUMENT_TOKENS:
        raise Ctx2LoraError(f"the document is over the limit of {MAX_DOCUMENT_TOKENS:,} tokens")
    window = context_window(config) or 4 * SECTION_TOKENS
    return pieces(text, min(SECTION_TOKENS, window // 4), count_tokens)


class Distiller:
    def __init__(
        self, model: Any, tokenizer: Any, writer: Any, settings: Distillation, progress: Progress
    ) -> None:
        self._model, self._settings, self._progress = model, settings, progress
        # We adapt only the upper half of the layers. It learns as much in the same time, since the
        # lower half then runs only once for each example.
        first_layer = len(Stack(model).blocks) // 2
        self.student = Student(model, first_layer)
        self.scales = target_scales(model, first_layer)
        self._text_files = _template_without_thoughts(tokenizer)
        teacher = Teacher(model, tokenizer, Recipe.top_k, **NO_THOUGHTS)
        asker = teacher if writer is None else Teacher(writer, _required_tokenizer(writer), 0)
        self._study, self._status = SelfStudy(self.student, teacher, asker), ""

    def run(
        self, documents: Iterable[tuple[str, Sequence[str]]], count: int, batch_size: int
    ) -> Iterator[tuple[str, Adapter]]:
        """Yields each document's name and adapter. When one is done, the next starts to train."""
        training: dict[str, Learner] = {}
        most_steps, finished = SECTIONS_AT_ONCE * self._settings.steps, 0
        base_model = lasting_name(self._model.name_or_path)

        def until_fewer_than(learners: int, steps: int) -> Iterator[tuple[str, Adapter]]:
            nonlocal finished
            while training and (
                len(training) >= learners or sum(each.steps for each in training.values()) > steps
            ):
                self._train(training)
                for name in [name for name, each in training.items() if each.done == each.steps]:
                    with prefixed(name):
                        adapter = training.pop(name).adapter(base_model, self._text_files)
                    finished += 1
                    self._status = f"{finished} of {count} done. "
                    yield name, adapter

        with _frozen(self._model):
            self._status = f"0 of {count} done. "
            for name, sections in documents:
                steps = len(sections) * self._settings.steps
                yield from until_fewer_than(batch_size, most_steps - steps)
                batches = step_batches(self.lessons(name, sections), self._settings.seed)
                training[name] = Learner(self.scales, batches, steps, self._settings)
            yield from until_fewer_than(1, 0)

    def lessons(self, name: str, sections: Sequence[str]) -> Lessons:
        parts, settings = [], self._settings
        for number, section in enumerate(sections):
            place = f"section {number + 1} of {len(sections)}"
            self._progress(f"{self._status}Writing questions on {name}, {place}")
            before = sections[number - 1] if number else None
            with prefixed(name):
                parts.append(
                    self._study.lessons(section, before, settings.questions, settings.seed << 32)
                )
        questions, recitals, _ = ([*chain(*kind)] for kind in zip(*parts, strict=True))
        if not questions:
            message = f"{name}: the model wrote no question, so it only learns to repeat the text"
            warnings.warn(f"{message}; name a stronger teacher", stacklevel=2)
        return Lessons(questions, recitals, parts[0].general)

    def _train(self, training: dict[str, Learner]) -> None:
        losses = self.step(list(training.values()))
        for name, loss in zip(training, losses, strict=True):
            if not loss < torch.inf:
                raise Ctx2LoraError(f"{name}: the loss is not finite; use float32 or a lower rate")
        nearest = min(training.values(), key=lambda each: each.steps - each.done)
        self._progress(
            f"{self._status}Training {len(training)}: step {nearest.done} of {nearest.steps}, "
            f"loss {sum(losses) / len(losses):.3f}"
        )

    @torch.enable_grad()
    def step(self, learners: Sequence[Learner]) -> list[float]:
        """Takes a step for each learner, and returns its mean loss over its answers' tokens."""
        size = ADAPTERS_A_CPU_PASS if self._model.device.type == "cpu" else len(learners)
        losses: list[float] = []
        for start in range(0, len(learners), size):
            some = learners[start : start + size]
            batches = [next(each.batches) for each in some]
            means = self.student.losses([each.weights() for each in some], batches)
            totals = torch.stack(list(map(_by_token, means, batches)))
            totals.sum().backward()
            losses += totals.tolist()
            for each in some:
                each.step()
        return losses


def _template_without_thoughts(tokenizer: Any) -> TextFiles:
    """A chat template in which thinking is off by default, as it was in training."""
    stock = tokenizer.get_chat_template() if tokenizer.chat_template is not None else ""
    if "enable_thinking" not in stock:
        return {}
    default = "{% set enable_thinking = enable_thinking | default(false) %}"
    return {TEMPLATE_FILE: shared_blob(f"{default}{stock}".encode())}


def _by_token(means: torch.Tensor, answers: Sequence[Answer]) -> torch.Tensor:
    lengths = means.new_tensor([len(answer.top_ids) for answer in answers])
    return means @ lengths / lengths.sum()


def _required_tokenizer(model: Any) -> Any:
    if (tokenizer := stored_tokenizer(model)) is None:
        raise Ctx2LoraError(f"no tokenizer is stored with {model.name_or_path or 'the model'}")
    return tokenizer


@contextmanager
def _frozen(model: Any) -> Iterator[None]:
    """Freezes the model in eval mode, and afterwards leaves it as the caller had it."""
    learning = [each for each in model.parameters() if each.requires_grad]
    modes = {module: module.training for module in model.modules()}
    try:
        model.requires_grad_(False).eval()
        yield
    finally:
        for parameter in learning:
            parameter.requires_grad_()
        for module, mode in modes.items():
            module.training = mode
