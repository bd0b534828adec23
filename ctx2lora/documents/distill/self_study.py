"""The examples that a model writes for itself, to learn a document from."""

import random
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from ctx2lora.documents.chunking import token_ids
from ctx2lora.documents.distill.general_prompts import GENERAL_PROMPTS
from ctx2lora.documents.sections import pieces, sentences
from ctx2lora.documents.student import Answer, Student, shared_start
from ctx2lora.documents.teacher import Teacher

# The most tokens in each kind of text. An answer is cut off, because its start holds the fact and
# its rest often rambles.
QUESTION, ANSWER, GENERAL_ANSWER, PASSAGE, RECITAL, CUE = 24, 32, 12, 20, 128, 24
STEP_TOKENS = 192  # one adapter's tokens in a step, without the prefix that its examples share

# Asked in a chat, small models write long and vague questions. They do better when they continue
# these examples.
_EXAMPLES = """\
Text: The bridge over the Tamar was designed by Isambard Brunel. It opened in 1859 and carries \
two railway tracks into Cornwall.

Passage: It opened in 1859 and carries two railway tracks into Cornwall.
Questions about this passage:
- When did the Tamar bridge open?
- How many tracks does Brunel's bridge carry?
- Where does the railway over the Tamar lead?

Text: Because its soil is poor in nitrogen, farmers in the Orne valley grow clover between \
harvests, a practice known as rotation.

Passage: between harvests, a practice known as rotation.
Questions about this passage:
- What is the practice of growing clover between harvests called?

Passage: farmers in the Orne valley grow clover
Questions about this passage:
- Which crop is planted between harvests?
- Who grows clover?

"""
_REQUEST = "Text: {}\n\nPassage: {}\nQuestions about this passage:\n-"
_OPENINGS = (*4 * [" What"], *3 * [""], " Which", " How", " Who", " When", " Where", " Why")
_QUESTION = re.compile(r"[^?？]*\w[^?？]*[?？]")  # noqa: RUF001


class Lessons(NamedTuple):
    questions: list[Answer]
    recitals: list[Answer]  # the text itself, which covers what no question asks
    general: list[Answer]


SHARES = (0.664, 0.136, 0.2)  # of the tokens, for each field of Lessons


class SelfStudy:
    def __init__(self, student: Student, teacher: Teacher, writer: Teacher) -> None:
        """The `writer` asks. The `teacher`, which is the student's own model, answers."""
        self._student, self._teacher, self._writer = student, teacher, writer

    def lessons(self, section: str, before: str | None, questions: int, seed: int) -> Lessons:
        """`before` is the section that this one follows."""
        asked = self._questions(section, questions, seed)
        answers = [answer for answer, _ in self._teacher.answers(section, asked, ANSWER)]
        recitals = self._student.with_states(list(self._recitals(section, before)))
        return Lessons(self._student.with_states(answers), recitals, self._general)

    @cached_property
    def _general(self) -> list[Answer]:
        answers = self._teacher.answers(None, GENERAL_PROMPTS, GENERAL_ANSWER)
        return self._student.with_states([_sharpened(answer) for answer, _ in answers])

    def _count_tokens(self, text: str) -> int:
        return len(token_ids(self._teacher.tokenizer, text))

    def _questions(self, section: str, count: int, seed: int) -> list[str]:
        """Aims each question at a sentence or a part of one. Otherwise most ask about the first."""
        passages = []
        for whole in filter(str.strip, sentences(section)):
            for part in pieces(whole, PASSAGE, self._count_tokens):
                passages += [whole.strip(), part]
        indices = (number * len(passages) // count for number in range(count))
        requests = [_REQUEST.format(section, passages[index]) for index in indices]
        openings = [_OPENINGS[5 * number % len(_OPENINGS)] for number in range(count)]
        longest = len(token_ids(self._writer.tokenizer, _EXAMPLES + max(requests, key=len)))
        examples = _EXAMPLES if longest + 2 * QUESTION <= self._writer.window else ""
        texts = [examples + each + word for each, word in zip(requests, openings, strict=True)]
        lines = zip(openings, self._writer.lines(texts, QUESTION, seed), strict=True)
        found = (_QUESTION.match(word + line) for word, line in lines)
        return list(dict.fromkeys(match[0].strip() for match in found if match))

    def _recitals(self, section: str, before: str | None) -> Iterator[Answer]:
        for piece in pieces(section, RECITAL, self._count_tokens):
            prompt = "Repeat the text."
            if before is not None:
                prompt = f"Continue the text: {pieces(before, CUE, self._count_tokens)[-1]}"
            yield self._teacher.given(prompt, piece)
            before = piece


def _sharpened(answer: Answer) -> Answer:
    """Squares the probabilities. At a near tie, a small error would otherwise flip the answer."""
    squares = answer.top_probabilities.square()
    return answer._replace(top_probabilities=squares / squares.sum(1, keepdim=True))


def step_batches(lessons: Lessons, seed: int) -> Iterator[list[Answer]]:
    """Endless batches. Each is filled from the next few examples, so that little is padding."""
    shared = shared_start([answer for kind in lessons for answer in kind])
    examples, waiting = _mixed(lessons, shared, random.Random(seed)), list[Answer]()
    while True:
        waiting += islice(examples, 16 - len(waiting))
        step, passed, room = list[Answer](), [], STEP_TOKENS
        for answer in waiting:
            if step and len(answer.ids) - shared > room:
                passed.append(answer)
            else:
                step.append(answer)
                room -= len(answer.ids) - shared
        waiting = passed
        yield step


def _mixed(kinds: Sequence[list[Answer]], shared: int, draw: random.Random) -> Iterator[Answer]:
    """Endless examples, each of the kind that is furthest behind its share of the tokens."""
    used = {kind: 0.0 for kind, answers in enumerate(kinds) if answers}
    queues: dict[int, list[Answer]] = {kind: [] for kind in used}
    while True:
        kind = min(used, key=used.__getitem__)
        queues[kind] = queues[kind] or draw.sample(kinds[kind], len(kinds[kind]))
        answer = queues[kind].pop()
        used[kind] += (len(answer.ids) - shared) / SHARES[kind]
        yield answer
