"""What `bench model` runs: a model with random adapters, its prompts, and what they must cost."""

import json
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx2lora.bench import DATA
from ctx2lora.bench.harness.processes import in_new_process
from ctx2lora.bench.harness.random_adapters import body_sites, random_adapter, random_prompts
from ctx2lora.bench.models.generation import Prompts, bare_inputs, first_logits, generate_sampler
from ctx2lora.bench.models.memory import resident_bytes
from ctx2lora.checkpoints.origin import model_origin
from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer
from ctx2lora.errors import Ctx2LoraError
from ctx2lora.model.sites import Site
from ctx2lora.wrapper import MultiLoraModel
from ctx2lora_kernels.quant.packed_tensor import PackedTensor
from ctx2lora_kernels.quant.weight import code_bits

LARGE = 10**9  # parameters; such a model's weights do not fit a processor's caches


class Spec(NamedTuple):
    """The adapters and prompts of a workload. The flags may replace the first three fields."""

    adapters: int
    rank: int
    batches: Sequence[tuple[int, int]]  # rows, and tokens in each prompt
    adapts: Callable[[Site], bool]
    has_real_text: bool = True  # random tokens would not reach the experts that text does


class Workload:
    """Loads the adapters into the model, and saves them for the peers to load.

    Whatever must last until the benchmark ends, such as a peer's process, goes on `resources`.
    """

    def __init__(
        self,
        name: str,
        model: MultiLoraModel,
        load_options: dict[str, Any],
        spec: Spec,
        resources: ExitStack,
    ) -> None:
        self.name, self.model, self.load_options, self.spec = name, model, load_options, spec
        self.dtype: torch.dtype = load_options["dtype"]
        self.is_large: bool = model.model.num_parameters() >= LARGE
        self.resources = resources
        self.scratch = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        self.folders = {f"adapter{i}": self.scratch / str(i) for i in range(spec.adapters)}
        self._body, task_type = body_sites(model), "CAUSAL_LM" if is_decoder(model) else None
        self.adapted = list(filter(spec.adapts, self._body))
        for seed, (adapter, folder) in enumerate(self.folders.items()):
            random_adapter(self.adapted, spec.rank, seed, task_type).save(folder)
            model.load_adapter(folder, adapter)

    def batch(self, rows: int, length: int) -> Prompts:
        """Row i has adapter i, and the adapters start again if they run out."""
        if self.spec.has_real_text:
            ids = real_text(self.name, rows, length)
        else:
            ids = random_prompts(self.model.runtime.vocabulary, rows, length)
        return Prompts(ids.to(self.model.device), list(islice(cycle(self.folders), rows)))

    def first_logits(self, batch: Prompts) -> Tensor:
        """Our logits with no adapter, which other engines are checked against."""
        return first_logits(self.model, batch.ids)

    def work(self, batch: Prompts, with_adapters: bool) -> dict[str, tuple[float, float]]:
        """Bytes and FLOPs by phase, of the linear layers and of the experts that this text uses.

        The head sees one token a row. Attention is left out, so the floor is too low for long rows.
        """
        experts: dict[Any, list[Tensor]] = {s.module: [] for s in self._body if is_experts(s)}
        hooks = [
            m.register_forward_pre_hook(lambda m, args: experts[m].append(args[1])) for m in experts
        ]
        if hooks:
            generate_sampler(self.model, bare_inputs(batch.ids) | {"disable_compile": True}, 1)()
        for hook in hooks:
            hook.remove()
        (rows, length), work = batch.ids.shape, {}
        head = self.model.model.get_output_embeddings().weight
        for step, (phase, tokens) in enumerate([("prefill", rows * length), ("decode", rows)]):
            read, products = head.nbytes, rows * head.numel()
            for site in self._body:
                size = site.shape[-2] * site.shape[-1]
                factors = self.factors(site) if with_adapters and self.spec.adapts(site) else 0
                ids = experts[site.module][step] if site.module in experts else torch.zeros(tokens)
                by_adapter = ids.view(rows, -1)[: self.spec.adapters]
                weight = getattr(site.module, site.parameter)
                read += size * len(ids.unique()) * weight.nbytes / weight.numel()
                used = sum(len(row.unique()) for row in by_adapter)
                read += factors * used * self.dtype.itemsize
                products += (size + factors) * ids.numel()
            work[phase] = (read, 2.0 * products)
        return work

    def memory_over_need(self, on_engine: bool) -> float:
        """Resident memory at the largest batch, over the weights, factors and cache blocks."""
        model, inputs = self.model.model, self.batch(*max(self.spec.batches)).inputs()
        source = self.name, type(model).__name__, self.load_options
        resident, blocks = in_new_process(resident_bytes, *source, self.folders, inputs, on_engine)
        factors = sum(torch.Size(s.shape[:-2]).numel() * self.factors(s) for s in self.adapted)
        file = self.gguf_file()
        weights = file.stat().st_size if file else sum(p.nbytes for p in model.parameters())
        return resident / (weights + factors * self.spec.adapters * self.dtype.itemsize + blocks)

    def gguf_file(self) -> Path | None:
        """The GGUF file that holds the model's weights as they are, if there is one."""
        return None if self.load_options["quantize"] else model_origin(self.model.model).gguf_path

    def factors(self, site: Site) -> int:
        """The number of one adapter's parameters on a layer, or on one of its experts."""
        return self.spec.rank * sum(site.shape[-2:])


def is_decoder(model: MultiLoraModel) -> bool:
    return bool(model.model.can_generate())


def is_experts(site: Site) -> bool:
    return len(site.shape) == 3


def packed_bits(model: Any) -> int | None:
    """The fewest bits that a packed weight has, or None if no weight is packed."""
    packed = (each for each in model.parameters() if isinstance(each, PackedTensor))
    return min((code_bits(each.weight.form) for each in packed), default=None)


def real_text(model: str, rows: int, length: int) -> Tensor:
    """Row i starts at passage i, and runs on into the next if it has to."""
    text = (DATA / "passages.json").read_text(encoding="utf-8")
    passages = load_tokenizer(model)(json.loads(text)).input_ids
    if not any(passages):
        raise Ctx2LoraError(f"the tokenizer of {model} gives no tokens for English text")
    streams = (chain.from_iterable(islice(cycle(passages), row, None)) for row in range(rows))
    return torch.tensor([list(islice(stream, length)) for stream in streams])
