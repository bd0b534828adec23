"""What `/metrics` shows. No adapter's name is a label, since there may be thousands."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from ctx2lora.engine.core import EngineCore
from ctx2lora.serve.queue_limits import QueueLimiter

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_STEP_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    def __init__(self, core: EngineCore, limiter: QueueLimiter) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_EngineTotals(core))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"ctx2lora_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, value: Callable[[], float]) -> None:
            Gauge(f"ctx2lora_{name}", text, registry=registry).set_function(value)

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
            return Histogram(f"ctx2lora_{name}", text, buckets=buckets, registry=registry)

        self.finished = counter("requests_finished", "Accepted answers that ended.", "reason")
        self.refused = counter("requests_refused", "Error answers.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in accepted prompts.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        sizes = (1, 2, 4, 8, 16, 32, 64, 128)
        self.batch_size = histogram("batch_size", "Answers in a step.", sizes)
        self.queued = histogram("queue_seconds", "Time to a place in the batch.")
        self.first_token = histogram("first_token_seconds", "Time to the first token.")
        self.between_tokens = histogram("inter_token_seconds", "Between tokens.", _STEP_SECONDS)
        self.duration = histogram("request_seconds", "Time to the last token.")

        scheduler, pool = core.scheduler, core.runtime.pool

        def waiting() -> int:
            return max(limiter.answers - len(scheduler.running), 0)

        def cache_usage() -> float:
            return 1 - scheduler.blocks.num_free / scheduler.blocks.num_blocks

        gauge(
            "requests_in_flight", "Requests that are running or waiting.", lambda: limiter.requests
        )
        gauge("requests_running", "Answers in the batch.", lambda: len(scheduler.running))
        gauge("requests_waiting", "Answers that wait for an adapter or a place.", waiting)
        gauge("cache_usage_ratio", "The share of the cache that the batch holds.", cache_usage)
        gauge("adapters", "Adapters that are loaded or have been used.", lambda: len(pool.names))
        gauge("adapters_loaded", "Adapters in the pool.", lambda: len(pool.resident_names))


class _EngineTotals(Collector):
    def __init__(self, core: EngineCore) -> None:
        self._totals, self._pool = core.scheduler.stats, core.runtime.pool

    def collect(self) -> Iterator[CounterMetricFamily]:
        totals = self._totals
        for name, text, value in (
            (
                "prefix_cache_queries",
                "Prompt tokens looked for in the cache.",
                totals.prompt_tokens,
            ),
            ("prefix_cache_hits", "Prompt tokens found there.", totals.cached_tokens),
            ("preemptions", "Answers paused to make room.", totals.preemptions),
            ("pool_misses", "Adapters read or mixed for a request.", self._pool.misses),
        ):
            yield CounterMetricFamily(f"ctx2lora_{name}", text, value)
