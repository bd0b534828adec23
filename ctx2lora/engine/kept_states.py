"""Which recurrent states are kept for the prefix cache, and when others may resume from them.

Keys can be shared from any block on, but a recurrent state only where it was copied. A copy takes
as much memory as thousands of keys, so a request makes few:

    | what another prompt had too | the rest of the prompt | the answer so far     |
                                  ^                     ^                       ^
                                  branch                near its end            its last block
"""

from typing import NamedTuple

from ctx2lora.engine.request import Request
from ctx2lora.runner.block_pool import BlockPool
from ctx2lora.runner.kv_cache import Prefix
from ctx2lora_kernels.core import BLOCK_SIZE

# The next turn of a chat may lack a prompt's last tokens, such as those that open the reasoning.
PROMPT_MARGIN = 8
MIN_BRANCH_TOKENS = 4 * BLOCK_SIZE  # that a state at a branch must save


class _Copy(NamedTuple):
    request: Request
    place: int
    is_of_answer: bool


class KeptStates:
    """A copy is published only after its step has run, since a step that fails may not write it."""

    def __init__(self, places: BlockPool) -> None:
        self._places = places
        self._copies: dict[bytes, _Copy] = {}  # those that the step in hand makes, by their keys
        self._scheduled: list[Request] = []  # its requests that resume, or make a copy

    def is_coming(self, keys: list[bytes]) -> bool:
        """Whether the step in hand keeps a state after one of these blocks."""
        return not self._copies.keys().isdisjoint(keys)

    def plan(self, request: Request, prefix: Prefix) -> None:
        """Chooses where a request that has just been admitted keeps its states."""
        last = (request.prompt_length - PROMPT_MARGIN) // BLOCK_SIZE * BLOCK_SIZE
        request.kept_positions = [last] if last > prefix.num_tokens else []
        if prefix.num_tokens + MIN_BRANCH_TOKENS <= prefix.num_seen < last:
            # A chunk can make only one copy.
            request.kept_positions, request.chunk_end = [prefix.num_seen, last], last

    def schedule(self, request: Request, start: int, end: int) -> None:
        """Asks the step for a copy, if one is due among these tokens and a place is free."""
        assert request.info is not None
        is_of_answer = start >= request.prompt_length and start % BLOCK_SIZE == 0
        due = [start] if is_of_answer else [n for n in request.kept_positions if start <= n < end]
        key = request.block_keys(due[0])[-1] if due and request.is_paged else None
        is_known = key in self._copies or key in self._places.block_by_key
        if key is not None and not is_known and self._places.num_free:
            self._copies[key] = copy = _Copy(request, self._places.take(), is_of_answer)
            request.info = request.info._replace(kept=copy.place, kept_position=due[0])
        if request.info.kept >= 0 or request.info.source != request.info.place:
            self._scheduled.append(request)

    def settle(self, has_succeeded: bool) -> None:
        """Ends the step in hand."""
        for key, (request, place, is_of_answer) in self._copies.items():
            if has_succeeded and request.error is None:
                self._places.publish(place, key)
                if is_of_answer:  # only the latest is of use to the next turn
                    self._places.unpublish(request.answer_state_key)
                    request.answer_state_key = key
            self._places.release([place])
        for request in self._scheduled:
            if (info := request.info) is not None:  # or else it has ended, and holds nothing
                self._places.release([] if info.source == info.place else [info.source])
                request.info = info._replace(source=info.place, kept=-1)
        self._copies, self._scheduled = {}, []
