"""The search for one workload's choices. It runs no kernel itself, and asks a worker about each.

Choices depend on each other. One may make other keys appear or vanish, and two may win only
together, as dependent launch does with a product of ours that is level with cuBLAS. So the search
first climbs from the defaults, a choice at a time. It then switches every near miss on at once, and
drops the choices that do not pay in the company of the rest.

A size that is not searched takes only the second step, with the winners of the other sizes.

Checks cost more than timings, so only the winners are checked, and all together.
"""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ctx2lora.bench.gpu.tune.case import Workload
from ctx2lora.bench.gpu.tune.worker import Failure
from ctx2lora_kernels.core.tuning_table import DEFAULT, Entries, Key

MIN_GAIN = 1.003  # of a whole workload, of which one choice is a small part
NEAR_MISS = 0.9  # no neighbour makes up for a larger loss

Choice = tuple[Any, ...]
Choices = dict[Key, Choice]  # those that differ from the defaults
Barred = dict[tuple[str, Choice], str]  # the cause, by kernel and choice


class Gain(NamedTuple):
    """How many times as fast some choices were as others, in each round of turns."""

    rounds: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def losses(self) -> int:
        return sum(each <= 1 for each in self.rounds)

    @property
    def beats_noise(self) -> bool:
        """By chance alone, 11 of 12 rounds are won once in 300 comparisons."""
        return self.losses <= 1 and self.median >= MIN_GAIN


class Outcome(NamedTuple):
    key: Key
    choice: Choice
    gain: float  # the workload's time with the default over its time with the choice, or 1
    rejected: dict[str, str]  # the candidates that failed, with the cause

    @property
    def is_default(self) -> bool:
        return self.gain == 1

    def as_dict(self) -> dict[str, Any]:
        return self.key._asdict() | dict(zip(self._fields[1:], self[1:], strict=True))


class Search:
    """`ask` calls a method of the workload's `Judge`. `settled` choices are taken as they are.

    A choice that shows a fault is added to `barred`, so that no shape or size uses it.
    """

    def __init__(
        self, ask: Callable[..., Any], workload: Workload, settled: Entries, barred: Barred
    ) -> None:
        self._ask, self._workload, self._settled, self._barred = ask, workload, settled, barred
        self._unfit: dict[tuple[Key, Choice], str] = {}  # those that do not compile or fit here
        self._answers: dict[object, Any] = {}
        self._tried: dict[tuple[Key, Choice], float] = {}  # the gain over the best until then
        self._gains: dict[Key, float] = {}  # of each choice that was kept, beside the others
        self._running: Choices = {}
        self._have_run: set[tuple[Key, Choice]] = set()

    def outcomes(self) -> list[Outcome]:
        """Raises `Failure` if the defaults themselves fail."""
        while True:
            try:
                choices = self._fastest()
                if choices:
                    self._answer("check", choices)
                return [self._outcome(key, choices) for key in self._open_keys(choices)]
            except Failure as failure:
                self._blame(failure)

    def _fastest(self) -> Choices:
        self._tried.clear()
        start = self._completed({})
        best = self._climbed(start) if self._workload.is_searched else start
        bold = self._pruned(self._climbed(self._completed(self._near_misses(best) | best)))
        best = bold if bold == best or self._gain(best, bold).beats_noise else self._pruned(best)
        return best if best == start or self._gain(start, best).beats_noise else start

    def _climbed(self, choices: Choices) -> Choices:
        """Tries each untried candidate for each key, also for the keys that a win reveals."""
        done: set[Key] = set()
        while key := next((k for k in self._open_keys(choices) if k not in done), None):
            done.add(key)
            for choice in self._contenders(key, choices):
                if (key, choice) not in self._tried:
                    challenger = self._completed(choices | {key: choice})
                    gain = self._gain(choices, challenger)
                    self._tried[key, choice] = gain.median
                    choices = challenger if gain.beats_noise else choices
        return choices

    def _contenders(self, key: Key, choices: Choices) -> list[Choice]:
        winners = {choice for other, choice in self._settled.items() if other[:2] == key[:2]}
        return [
            choice
            for choice in self._asked(choices)[key][1:]
            if choice != choices.get(key)
            and not self._objection(key, choice)
            and self._tried.get((key, choice), 1) >= NEAR_MISS
            and (self._workload.is_searched or not winners or choice in winners)
        ]

    def _near_misses(self, choices: Choices) -> Choices:
        """The best of each key's candidates that did not win."""
        return {
            key: max(contenders, key=lambda choice: self._tried.get((key, choice), 0))
            for key in self._open_keys(choices)
            if (contenders := self._contenders(key, choices))
        }

    def _pruned(self, choices: Choices) -> Choices:
        """It goes backwards, since a key that is asked for earlier may depend on the later ones."""
        for key in reversed(self._open_keys(choices)):
            if key in choices:
                without = self._completed({k: each for k, each in choices.items() if k != key})
                gain = self._gain(without, choices)
                self._gains[key] = gain.median
                choices = choices if gain.beats_noise else without
        return choices

    def _completed(self, choices: Choices) -> Choices:
        """Adds the settled choices that these bring into play, and drops those that they hide."""
        wanted = {**choices, **self._settled}
        completed = {
            key: candidates[candidates.index(choice)]
            for key, candidates in self._asked(choices).items()
            if (choice := wanted.get(key, DEFAULT)) in candidates
            and not self._objection(key, choice)
        }
        return completed if completed == choices else self._completed(completed)

    def _open_keys(self, choices: Choices) -> list[Key]:
        """A key for another size, such as the head's in prefill, has a better workload."""
        tokens = self._workload.tokens
        return [
            key
            for key, candidates in self._asked(choices).items()
            if len(candidates) > 1 and key.tokens == tokens and key not in self._settled
        ]

    def _objection(self, key: Key, choice: Choice) -> str | None:
        return self._barred.get((key.kernel, choice)) or self._unfit.get((key, choice))

    def _asked(self, choices: Choices) -> dict[Key, Sequence[Choice]]:
        return dict(self._answer("asked", choices))

    def _gain(self, before: Choices, after: Choices) -> Gain:
        for choices in (before, after):  # each runs alone first, so that a crash has one cause
            self._answer("run", choices)
            self._have_run |= choices.items()
        gain: Gain = self._answer("gain", before, after)
        return gain

    def _answer(self, method: str, *arguments: Choices) -> Any:
        """Answers are kept, so that searching again after a rejection costs little."""
        question = method, *(frozenset(each.items()) for each in arguments)
        if question not in self._answers:
            self._running = arguments[-1]
            self._answers[question] = self._ask(method, *arguments)
        return self._answers[question]

    def _blame(self, failure: Failure) -> None:
        """Rejects the choice that caused the failure, or all that may have."""
        suspects = list(self._running.items())
        newcomers = [each for each in suspects if each not in self._have_run]
        if len(newcomers) == 1 and newcomers[0][0] not in self._settled:
            suspects = newcomers
        else:
            # A lone suspect need not fail twice, but the defaults must be cleared.
            for count in range(len(suspects) + (len(suspects) > 1)):
                try:
                    self._answer("check", dict(suspects[:count]))
                except Failure as found:
                    suspects, failure = suspects[:count][-1:], found
                    break
        if not suspects:
            raise failure
        for key, choice in suspects:
            if failure.is_fault or key in self._settled:
                self._barred[key.kernel, choice] = str(failure)
            else:
                self._unfit[key, choice] = str(failure)

    def _outcome(self, key: Key, choices: Choices) -> Outcome:
        default, *others = self._asked(choices)[key]
        rejected = {repr(each): cause for each in others if (cause := self._objection(key, each))}
        if key in choices:
            return Outcome(key, choices[key], self._gains[key], rejected)
        return Outcome(key, default, 1.0, rejected)


def revocations(settled: Entries, barred: Barred) -> list[Outcome]:
    """A fault may have been there in earlier checks too, without showing."""
    return [
        Outcome(key, DEFAULT, 1.0, {repr(choice): barred[key.kernel, choice]})
        for key, choice in settled.items()
        if (key.kernel, choice) in barred
    ]
