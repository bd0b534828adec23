"""OpenVINO GenAI with no adapter, as a further peer of the engine with an adapter on every row."""

from functools import partial
from importlib.metadata import version

import torch

from ctx2lora.bench import LARGE_MODEL, SMALL_MODEL
from ctx2lora.bench.harness.processes import in_new_process
from ctx2lora.bench.models.lineups import UNPACKED, Lineup, engine_spec, on_the_engine
from ctx2lora.bench.models.openvino_process import Variant, first_logits, generate
from ctx2lora.bench.models.openvino_writer import ARCHITECTURES, write_openvino
from ctx2lora.bench.models.peers import Check, Peer, engine_goals, through_process
from ctx2lora.bench.models.workload import Spec, Workload, packed_bits
from ctx2lora.errors import Ctx2LoraError

# By model and batch: OpenVINO's time over ours, in prefill and in decode.
GOALS = {
    SMALL_MODEL: {(8, 16): (1.2, 1.4), (32, 16): (1.05, 1.3), (1, 2048): (1.1, 1.1)},
    LARGE_MODEL: {(32, 16): (1.35, 1.4)},
}
# These are for a large model in 4 bits, with int8 activations.
INT4_GOALS = {(8, 16): (1.6, 2.0), (32, 16): (1.6, 2.0)}


def default_spec(model: str, is_quantized: bool) -> Spec:
    return engine_spec(INT4_GOALS if is_quantized else GOALS.get(model, {}))


def against_openvino(w: Workload) -> Lineup:
    peer, lineup = _peer(w), on_the_engine(w)
    versions = [f"openvino-genai {version('openvino-genai')}"]
    return lineup._replace(peers=[*lineup.peers, peer], versions=versions)


def _peer(w: Workload) -> Peer:
    if w.model.config.model_type not in ARCHITECTURES:
        raise Ctx2LoraError(f"the comparison with OpenVINO takes {', '.join(ARCHITECTURES)}")
    our_bits = packed_bits(w.model)
    bits = our_bits and (4 if our_bits <= 4 else 8)
    options = {"dtype": w.dtype}
    if bits and not w.load_options["quantize"]:
        options |= UNPACKED
    # Each engine rounds the weights in its own way, which in 4 bits moves the logits by over half.
    # So there, OpenVINO is checked against transformers on the weights as it has rounded them.
    folder = w.scratch / "openvino"
    batches = [w.batch(*each).ids for each in w.spec.batches if bits]
    rounded = in_new_process(write_openvino, w.name, options, bits, folder, batches)
    reference = (lambda batch: rounded[batch.ids.shape]) if bits else w.first_logits

    # The pipeline's default cache has 8 bits, and the exporter asks for 16 if weights are floats.
    is_fp32 = w.dtype == torch.float32
    narrow, wide = (Variant(str(folder), each, is_fp32) for each in ("u8", "f16"))
    variants = {"8-bit cache": partial(generate, narrow), "16-bit cache": partial(generate, wide)}
    samplers, logits = through_process(w, variants, partial(first_logits, (wide, narrow)))
    goals = {} if bits else GOALS.get(w.name, {})
    if bits == 4 and w.is_large and w.load_options["activations"]:
        goals = INT4_GOALS
    check = Check(logits, reference, lambda _: 0.2 if bits else 0.1)  # it rounds activations too
    return Peer("OpenVINO", samplers, check, engine_goals(w, goals))
