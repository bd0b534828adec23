"""What `/metrics` shows. No adapter's name is a label, since there may be thousands."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"ctx2lora_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"ctx2lora_{name}", text, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"ctx2lora_{name}", text, buckets=buckets, registry=registry)

        self.finished = counter("requests_finished", "Accepted requests that ended.", "reason")
        self.refused = counter("requests_refused", "Error answers.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in accepted prompts.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.in_flight = gauge("requests_in_flight", "Requests that are running or waiting.")
        self.adapters = gauge("adapters", "Adapters that can be asked for.")
        self.loaded_adapters = gauge("adapters_loaded", "Adapters in the pool.")
        self.batch_size = histogram(
            "batch_size", "Requests in a step.", (1, 2, 4, 8, 16, 32, 64, 128)
        )
        self.first_token = histogram("first_token_seconds", "Time to the first token.", _SECONDS)
        self.duration = histogram("request_seconds", "Time to the last token.", _SECONDS)
