"""What distillation learns of a paragraph, what it keeps of the model, and what it costs."""

import copy
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ctx2lora import Adapter, distill, unpatch
from ctx2lora.bench import DATA
from ctx2lora.bench.harness.report import Report
from ctx2lora.bench.harness.samplers import clock
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.models.generation import generate_path
from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer
from ctx2lora.documents.datasets import Document
from ctx2lora.documents.distill.distillation import (
    NO_THOUGHTS,
    Distiller,
    default_dtype,
    split_into_sections,
)
from ctx2lora.documents.distill.learner import Learner
from ctx2lora.documents.distill.self_study import step_batches
from ctx2lora.documents.evaluation import CONDITIONS, ask, recall, rouge_l
from ctx2lora.documents.hypernet.hypernetwork import loaded
from ctx2lora.documents.recipe import Distillation
from ctx2lora.documents.student import Answer
from ctx2lora.engine.engine import Engine
from ctx2lora.io.prompts import BASE_NAME, Prompt
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.core.tuning import BATCH_SIZE

TOGETHER, ANSWER_TOKENS, GENERAL_TOKENS, RESAMPLES = 8, 64, 32, 10_000


def run(
    name: str,
    documents: Sequence[Document],
    device: torch.device,
    rounds: int,
    show: Callable[[str], object],
) -> Report:
    model, texts = loaded(name, default_dtype(device), device), [d.context for d in documents]
    start = time.perf_counter()
    adapters = dict(zip(texts, distill(model, texts, progress=show), strict=True))
    minutes = (clock(device) - start) / 60 * TOGETHER / len(texts)
    targets = [Target(f"minutes for {TOGETHER} documents", minutes, 20, True)]
    show("Answering")
    engine = Engine(MultiLoraModel(model), batch_size=BATCH_SIZE)
    targets += _learned(engine, documents, adapters)
    targets += _kept(engine, list(adapters.values()))
    show("Training beside PEFT")
    targets.append(_against_peft(model, texts[0], rounds))
    path = f"training on patched layers, and answers on {generate_path(engine.model)}"
    return Report.of(f"Distillation on {name}", path, targets, model.dtype, device)


def _learned(
    engine: Engine, documents: Sequence[Document], adapters: dict[str, Adapter]
) -> Iterator[Target]:
    options: dict[str, Any] = {"batch_size": TOGETHER, "max_new_tokens": ANSWER_TOKENS}
    found = ask(
        lambda texts: map(adapters.__getitem__, texts),
        engine,
        documents,
        **options,
        template_options=NO_THOUGHTS,
        progress=iter,
    )
    asked = [each for each in found if None not in each.answers]
    yield Target("questions", len(asked))
    sums = np.zeros((len(documents), len(CONDITIONS)))
    for column, condition in enumerate(CONDITIONS):
        pairs = [(str(each.answers[column]), each.expected) for each in asked]
        np.add.at(sums[:, column], [a.document for a in asked], [recall(*p) for p in pairs])
        yield Target(f"{condition}: recall", float(sums[:, column].sum() / len(asked)))
        yield Target(f"{condition}: ROUGE-L", statistics.fmean(rouge_l(*pair) for pair in pairs))
        yield Target(f"{condition}: words", statistics.fmean(len(a.split()) for a, _ in pairs))

    def closed(totals: Any) -> Any:
        adapted, bare, _, read = totals.T
        return (adapted - bare) / np.maximum(read - bare, 1e-9)

    yield Target("part of the gap in recall that is closed", float(closed(sums.sum(0))), 0.6)
    drawn = np.random.default_rng(0).integers(len(sums), size=(RESAMPLES, len(sums)))
    ends = np.quantile(closed(sums[drawn].sum(1)), [0.025, 0.975])
    for end, value in zip(("from", "to"), ends, strict=True):
        yield Target(f"its 95% interval over documents, {end}", float(value))


def _kept(engine: Engine, adapters: Sequence[Adapter]) -> Iterator[Target]:
    """Asks general questions, which a model wrote and distillation never trains on."""
    quiz = json.loads((DATA / "quiz.json").read_text("utf-8"))

    def right(questions: Sequence[str], adapter: str) -> list[str]:
        prompts = [Prompt(question, adapter) for question in questions]
        answers = engine.answer(
            prompts, max_new_tokens=GENERAL_TOKENS, template_options=NO_THOUGHTS
        )
        return [q for q, a in zip(questions, answers, strict=True) if recall(a, quiz[q]) == 1]

    known, kept = right(list(quiz), BASE_NAME), []
    yield Target(f"of {len(quiz)} general questions, right with no adapter", len(known))
    for adapter in adapters if known else ():
        engine.model.load_adapter(adapter, "document")
        kept.append(len(right(known, "document")) / len(known))
    if kept:
        yield Target("part of those that stay right", statistics.fmean(kept), 0.95)
        yield Target("with the worst adapter", min(kept))


def _against_peft(model: Any, text: str, rounds: int) -> Target:
    """Times our training step and PEFT's in turns, on the same examples.

    Ours is charged its share of computing the lower layers' states, which it does only once.
    """
    import peft

    settings, tokenizer = Distillation(), load_tokenizer(model.name_or_path)
    distiller = Distiller(model.requires_grad_(False), tokenizer, None, settings, str)
    lessons = distiller.lessons("", split_into_sections(text, tokenizer, model.config)[:1])
    student = distiller.student
    student.with_states(lessons.general[:1])
    start = time.perf_counter()
    student.with_states([*lessons.questions, *lessons.recitals])
    states = (clock(model.device) - start) * TOGETHER / settings.steps

    unpatch(plain := copy.deepcopy(model))
    config = peft.LoraConfig(r=settings.rank, target_modules=[s.path for s in distiller.scales])
    peer = peft.get_peft_model(plain, config)
    optimizer = torch.optim.AdamW([p for p in peer.parameters() if p.requires_grad], fused=True)
    ours, in_peft = zip(
        *(tee(step_batches(lessons, seed)) for seed in range(TOGETHER)), strict=True
    )
    learners = [Learner(distiller.scales, each, settings.steps, settings) for each in ours]
    ratios = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        distiller.step(learners)
        middle = clock(model.device)
        for batches in in_peft:
            _padded_loss(peer, next(batches)).backward()
            optimizer.step()
            optimizer.zero_grad()
        ratios.append((clock(model.device) - middle) / (middle - start + states))
    name = f"PEFT's time for {TOGETHER} adapters, over ours"
    return Target.median(name, ratios[1:], 2)


def _padded_loss(model: Any, answers: Sequence[Answer]) -> torch.Tensor:
    """The distillation loss in PEFT. Rows are padded on the left, so only answers get logits."""

    def padded(rows: list[torch.Tensor]) -> torch.Tensor:
        return pad_sequence(rows, batch_first=True, padding_side="left").to(model.device)

    mask = padded([torch.ones_like(answer.ids) for answer in answers])
    logits = model(
        input_ids=padded([answer.ids for answer in answers]),
        attention_mask=mask,
        position_ids=(mask.cumsum(1) - 1).clamp(min=0),
        logits_to_keep=max(len(answer.top_ids) for answer in answers),
        use_cache=False,
    ).logits
    terms = [
        answer.top_probabilities.to(model.device)
        * row[-len(answer.top_ids) :]
        .float()
        .log_softmax(1)
        .gather(1, answer.top_ids.to(row.device))
        for answer, row in zip(answers, logits, strict=True)
    ]
    return -torch.cat([term.sum(1) for term in terms]).mean()
