"""Running a list of requests to their end, in the caller's thread."""

from collections import Counter, deque
from collections.abc import Callable, Sequence

from ctx2lora.adapters.mixture import Name
from ctx2lora.adapters.pool import Lease, PoolBusy
from ctx2lora.engine.core import EngineCore
from ctx2lora.engine.request import Request
from ctx2lora.errors import Ctx2LoraError


def complete(
    core: EngineCore,
    requests: Sequence[Request],
    names: Sequence[Name | None],
    on_finish: Callable[[], object] = lambda: None,
) -> None:
    """Runs each request on the adapter of its name. `on_finish` is called whenever a step ends one.

    All adapters that fit the pool are leased at the start, and the rest as room comes free.
    """
    pool, leases = core.runtime.pool, {name: Lease() for name in names}
    # The pool refers to a mixture weakly, so this variable keeps its known size alive.
    _found = [pool.find(name) for name in filter(None, leases)]
    for request, name in zip(requests, names, strict=True):
        request.lease = leases[name]
    unfinished = Counter(request.lease for request in requests)
    unleased, unstarted = deque(leases), list(requests)

    def count_as_finished(request: Request) -> bool:
        """Releases the adapter after its last request, and returns whether it did."""
        unfinished[request.lease] -= 1
        if is_last := not unfinished[request.lease]:
            pool.release(request.lease)
        return is_last

    def start_what_fits() -> None:
        errors: dict[Lease, str | None] = {}
        while unleased:
            name = unleased[0]
            must_wait = core.is_idle and not errors  # or our requests will make room
            try:
                pool.acquire([name] if name else [], leases[name], None if must_wait else 0)
                errors[leases[name]] = None
            except Ctx2LoraError as error:
                if isinstance(error, PoolBusy) and not must_wait:
                    break
                errors[leases[name]] = str(error)
            unleased.popleft()
        for request in unstarted if errors else ():
            if request.lease not in errors:
                continue
            if cause := errors[request.lease] or core.adapter_mismatch(request):
                core.end(request, "error", cause)
            else:
                core.add(request)
            if request.finish_reason is not None:
                count_as_finished(request)
        unstarted[:] = [each for each in unstarted if each.lease not in errors]

    try:
        core.refresh()
        core.runtime.follow_weights(leases)
        has_room = True
        while unleased or not core.is_idle:
            if unleased and (has_room or core.is_idle):
                start_what_fits()
            has_room = False
            for request in core.step():
                if request.finish_reason is not None:
                    has_room |= count_as_finished(request)
                    on_finish()
    except BaseException:
        core.clear()
        raise
    finally:
        for lease in leases.values():
            pool.release(lease)
