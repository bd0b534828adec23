"""What `/metrics` shows. No adapter's name is a label, since there may be thousands."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ctx2lora.engine.core import EngineCore
from ctx2lora.serve.queue_limits import QueueLimiter

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_STEP_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics(Collector):
    """The server updates the attributes. `collect` reads the other figures at each scrape."""

    def __init__(self, core: EngineCore, limiter: QueueLimiter) -> None:
        self._core, self._limiter = core, limiter
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"ctx2lora_{name}", text, labels, registry=registry)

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

    def collect(self) -> Iterator[Metric]:
        scheduler, pool, limiter = self._core.scheduler, self._core.runtime.pool, self._limiter
        stats, blocks, running = scheduler.stats, scheduler.blocks, len(scheduler.running)
        waiting, usage = max(limiter.answers - running, 0), blocks.usage
        for name, text, total in (
            ("prefix_cache_queries", "Prompt tokens looked for in the cache.", stats.prompt_tokens),
            ("prefix_cache_hits", "Prompt tokens found there.", stats.cached_tokens),
            ("preemptions", "Answers paused to make room.", stats.preemptions),
            ("pool_misses", "Adapters read or mixed for a request.", pool.misses),
        ):
            yield CounterMetricFamily(f"ctx2lora_{name}", text, total)
        for name, text, value in (
            ("requests_in_flight", "Requests that are running or waiting.", limiter.requests),
            ("requests_running", "Answers in the batch.", running),
            ("requests_waiting", "Answers that wait for an adapter or a place.", waiting),
            ("cache_usage_ratio", "The share of the cache that the batch holds.", usage),
            ("adapters", "Adapters that are loaded or have been used.", len(pool.names)),
            ("adapters_loaded", "Adapters in the pool.", len(pool.resident_names)),
        ):
            yield GaugeMetricFamily(f"ctx2lora_{name}", text, value)
