"""llama.cpp with no adapter, as a further peer of the engine with an adapter on every row."""

from collections.abc import Iterator
from functools import partial
from importlib.metadata import version

from ctx2lora.bench import LARGE_MODEL, SMALL_MODEL
from ctx2lora.bench.harness.report import Result
from ctx2lora.bench.harness.targets import Target
from ctx2lora.bench.models.generation import first_token_seconds
from ctx2lora.bench.models.gguf_writer import write_gguf
from ctx2lora.bench.models.lineups import MOE_MODEL, Lineup, engine_spec, on_the_engine
from ctx2lora.bench.models.llama_cpp_process import generate
from ctx2lora.bench.models.peers import Check, Peer, engine_goals, through_process
from ctx2lora.bench.models.workload import Spec, Workload, packed_bits
from ctx2lora.checkpoints.generation_config import context_window
from ctx2lora.engine.engine import Engine
from ctx2lora.errors import Ctx2LoraError

FIRST_TURN, ANSWER, SECOND_TURN = 2000, 16, 16  # tokens

# By model and batch: llama.cpp's time over ours, in prefill and in decode.
GOALS = {
    SMALL_MODEL: {
        (1, 16): (1.0, 1.0),
        (8, 16): (1.3, 1.4),
        (32, 16): (1.3, 1.4),
        (8, 512): (1.3, 1.4),
        (1, 2048): (1.5, 1.1),
    },
    MOE_MODEL: {(1, 128): (1.5, 1.0), (8, 16): (1.5, 1.3)},
    LARGE_MODEL: {(1, 128): (1.2, 1.0), (8, 16): (1.3, 1.5)},
    "allenai/OLMo-2-0425-1B-Instruct": {(1, 512): (1.3, 1.0), (8, 16): (1.3, 1.3)},
    "build/qwen3.5-0.8b": {(1, 512): (1.3, 1.0), (8, 16): (1.3, 1.3)},  # see write_random_model.py
}
# These are for a large quantised model, with activations rounded as llama.cpp rounds them.
ROUNDED_GOALS = {(1, 128): (1.5, 0.95), (8, 16): (1.5, 1.5)}


def default_spec(model: str) -> Spec:
    return engine_spec(GOALS.get(model, {}))


def against_llama_cpp(w: Workload) -> Lineup:
    peer, lineup = _peer(w), on_the_engine(w)

    def targets(results: list[Result]) -> Iterator[Target]:
        assert lineup.engine is not None
        longest, window = max(n for _, n in w.spec.batches), context_window(w.model.config) or 0
        if longest >= FIRST_TURN and window > FIRST_TURN + ANSWER + SECOND_TURN:
            ratios = [_second_turn(w, lineup.engine) for _ in range(3)]
            name = "time to a second turn's first token, over the first's"
            yield Target.median(name, ratios, 0.1, True)
        yield from lineup.targets(results)

    versions = [f"llama-cpp-python {version('llama-cpp-python')}"]
    return lineup._replace(peers=[*lineup.peers, peer], targets=targets, versions=versions)


def _peer(w: Workload) -> Peer:
    bits = packed_bits(w.model)
    if (file := w.gguf_file()) is None:
        if bits:
            raise Ctx2LoraError("llama.cpp needs the same weights, so give a quantised GGUF file")
        write_gguf(w.model.model, file := w.scratch / "model.gguf")
    variants = {
        "flash attention": partial(generate, str(file), flash_attention=True),
        "plain attention": partial(generate, str(file), flash_attention=False),
    }
    samplers, logits = through_process(w, variants, variants["plain attention"])
    # On K-quants, llama.cpp rounds 256 activations together, and is itself 0.13 from exact.
    check = Check(logits, w.first_logits, lambda _: 0.2 if bits else 0.1)
    is_rounded = w.load_options["activations"] and w.is_large
    goals = engine_goals(w, ROUNDED_GOALS if is_rounded else GOALS.get(w.name, {}))
    return Peer("llama.cpp", samplers, check, goals)


def _second_turn(w: Workload, engine: Engine) -> float:
    """The time to a second turn's first token, over the time to the first turn's."""
    ids, names = w.batch(1, FIRST_TURN + SECOND_TURN)
    first, second = ids[0, :FIRST_TURN].tolist(), ids[0, FIRST_TURN:].tolist()
    engine.core.clear()
    seconds = first_token_seconds(engine, [first], names)
    (done,) = engine.generate([first], names, max_new_tokens=ANSWER, ignore_eos=True)
    return first_token_seconds(engine, [first + done.token_ids + second], names) / seconds
