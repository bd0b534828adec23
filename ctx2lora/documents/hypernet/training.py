"""Training a hypernetwork on one device or several. A run can be stopped and resumed."""

import hashlib
import json
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from ctx2lora.adapters.sources import read_tensors, write_tensors
from ctx2lora.checkpoints.tokenizer.loading import load_tokenizer
from ctx2lora.documents.datasets import Document, read_documents
from ctx2lora.documents.hypernet.architecture import Architecture
from ctx2lora.documents.hypernet.examples import SHARD_DOCUMENTS, Examples, Preparer
from ctx2lora.documents.hypernet.hypernetwork import Hypernetwork, loaded
from ctx2lora.documents.hypernet.network import Network
from ctx2lora.documents.hypernet.objective import Objective
from ctx2lora.documents.recipe import Recipe
from ctx2lora.documents.stacks import Stack
from ctx2lora.errors import Ctx2LoraError, prefixed, reported_as, require_version
from ctx2lora.io.files import read_json
from ctx2lora.io.locations import lasting_name
from ctx2lora.io.writing import replacing, require_unused, write_text
from ctx2lora.model.sites import weight_shape

WORK_FOLDER, VERSION = "training", 1  # the version covers all files in that folder
FINAL_RATE, WEIGHT_DECAY, MAX_GRADIENT_NORM = 1e-7, 0.01, 1.0


def train(
    model: str,
    data: Path,
    output: Path,
    recipe: Recipe,
    *,
    dtype: torch.dtype = torch.float32,
    cpu: bool = False,
    save_every: int = 100,
    show: Callable[[str], object] = str,
) -> dict[str, Any] | None:
    """Writes the checkpoint to `output`, and goes on from what an earlier run left there.

    Returns a summary on the first process.
    """
    documents = list(read_documents(data, need_responses=recipe.loss != "distill"))
    accelerator, work = Accelerator(cpu=cpu, mixed_precision="no"), output / WORK_FOLDER
    if recipe.batch_size % accelerator.num_processes:
        raise Ctx2LoraError(f"the batch size must divide among {accelerator.num_processes} devices")
    model = lasting_name(model)
    base = loaded(model, dtype, accelerator.device).requires_grad_(False)
    hyper = _new_hypernetwork(base, model, documents, recipe)
    with accelerator.main_process_first():
        _claim_folder(
            output, {"model": model, "dtype": str(dtype), "data": _digest(documents)}, recipe
        )
    examples = _examples(hyper, documents, recipe, work, accelerator, show)

    optimizer = _optimizer(hyper.network, recipe)
    losses = _load_state(work / "state.safetensors", hyper.network, optimizer)
    network = accelerator.prepare_model(hyper.network)
    objective, done = Objective(hyper, network, recipe.l1), len(losses)
    for step in range(done, recipe.steps):
        batch = _batch(examples.usable, step, recipe)
        batch = batch[accelerator.process_index :: accelerator.num_processes]
        size = recipe.micro_batch_size or len(batch)
        total = torch.zeros((), device=accelerator.device)
        for start in range(0, len(batch), size):
            with nullcontext() if start + size >= len(batch) else accelerator.no_sync(network):
                micro_batch = [examples[number] for number in batch[start : start + size]]
                loss = objective(micro_batch).sum() / len(batch)
                accelerator.backward(loss)
            total += loss.detach()
        losses.append(float(accelerator.reduce(total, "mean")))
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
        if not norm.isfinite():
            raise Ctx2LoraError(f"step {step + 1} diverged; start anew with a lower learning rate")
        for group in optimizer.param_groups:
            group["lr"] = _learning_rate(step, recipe)
        optimizer.step()
        optimizer.zero_grad()
        show(f"Step {step + 1} of {recipe.steps}, loss {losses[-1]:.4f}")
        is_due = (step + 1) % save_every == 0 or step + 1 == recipe.steps
        if is_due and accelerator.is_main_process:
            _save_state(work / "state.safetensors", hyper.network, optimizer, losses)
    summary = None
    if accelerator.is_main_process:
        hyper.save(output)
        tenth = max(len(losses) // 10, 1)
        summary = {
            "documents": len(examples.usable),
            "documents_without_answers": len(documents) - len(examples.usable),
            "steps": len(losses),
            "resumed_at": done,
            "first_loss": losses[0],
            "final_loss": sum(losses[-tenth:]) / tenth,
        }
    accelerator.end_training()
    return summary


def _new_hypernetwork(
    base: Any, name: str, documents: Sequence[Document], recipe: Recipe
) -> Hypernetwork:
    stack, width = Stack(base), base.config.get_text_config().hidden_size
    count = len(stack.blocks)
    if (recipe.last_layers or count) > count:
        raise Ctx2LoraError(f"the model has {count} layers, not {recipe.last_layers}")
    layers = list(range(count))[-(recipe.last_layers or count) :]
    modules = {}
    for module in sorted(set(recipe.modules)):
        path = stack.module_path(layers[0], module)
        if (sizes := weight_shape(base.get_submodule(path))) is None:
            raise Ctx2LoraError(f"{module} is not a linear layer")
        modules[module] = sizes[::-1]
    fields = {
        "base_model": name,
        "layers": layers,
        "modules": modules,
        "rank": recipe.rank,
        "alpha": 2 * recipe.rank**1.5,
        "encoder_model": None,
        "encoder_depth": count - 1 if recipe.exit_layer is None else recipe.exit_layer,
        "encoder_states": layers if recipe.exit_layer is None else None,
        "encoder_width": width,
        "encoder_was_quantized": False,
        "width": recipe.width,
        "projection_width": recipe.projection_width or 4 * width,
        "latents": recipe.latents,
        "encoder_blocks": [True] * recipe.blocks,
        "decoder_blocks": [True],
        "heads": recipe.heads,
        "key_value_heads": recipe.heads // 4 if recipe.heads % 4 == 0 else recipe.heads,
        "head_size": recipe.head_size,
        "pre_head_layers": 1,
        "use_bias": True,
        "chunk_tokens": recipe.chunk_tokens,
        "trained_chunks": 1,
    }
    shape, most = Architecture.checked(fields), 1
    torch.manual_seed(recipe.seed)
    hyper = Hypernetwork(Network(shape, recipe.scale_b), base, base, load_tokenizer(name))
    for document in documents:  # this also finds a document that is too long, before any work
        with prefixed(document.place):
            most = max(most, len(hyper.chunks(document.context)))
    hyper.architecture = hyper.network.shape = replace(shape, trained_chunks=most)
    return hyper


def _digest(documents: Sequence[Document]) -> str:
    digest = hashlib.sha256()
    for document in documents:
        digest.update(json.dumps(document[1:]).encode())
    return digest.hexdigest()


def _claim_folder(output: Path, inputs: dict[str, Any], recipe: Recipe) -> None:
    """Makes sure that the folder holds this run or nothing."""
    settings = json.loads(json.dumps(inputs | asdict(recipe)))
    del settings["micro_batch_size"]  # it changes only the rounding
    path = output / WORK_FOLDER / "run.json"
    if path.exists():
        # A setting that is newer than the run had its default then.
        stored = json.loads(json.dumps(asdict(Recipe()))) | read_json(path)
        with prefixed(str(path)):
            require_version(stored.get("version"), VERSION)
        if changed := [name for name in settings if settings[name] != stored.get(name)]:
            raise Ctx2LoraError(
                f"{output} holds a run with another {changed[0]}; name a new folder"
            )
    else:
        require_unused(output, WORK_FOLDER)
        write_text(path, json.dumps({"version": VERSION} | settings, indent=2))


def _examples(
    hyper: Hypernetwork,
    documents: Sequence[Document],
    recipe: Recipe,
    work: Path,
    accelerator: Accelerator,
    show: Callable[[str], object],
) -> Examples:
    starts, preparer = range(0, len(documents), SHARD_DOCUMENTS), Preparer(hyper, recipe)
    shards = [work / f"examples-{number:05}.safetensors" for number in range(len(starts))]
    for first in range(0, len(shards), accelerator.num_processes):
        show(f"Preparing document {starts[first] + 1} of {len(documents)}")
        shard = first + accelerator.process_index
        if shard < len(shards) and not shards[shard].exists():
            preparer.write_shard(documents[starts[shard] :][:SHARD_DOCUMENTS], shards[shard])
        accelerator.wait_for_everyone()
    examples = Examples(shards, len(documents))
    if not examples.usable:
        raise Ctx2LoraError(f"no answer ended within {recipe.max_answer_tokens} tokens")
    return examples


def _batch(documents: Sequence[int], step: int, recipe: Recipe) -> list[int]:
    """A batch follows from the seed and the step alone, so that a run can resume."""
    size, count = recipe.batch_size, len(documents)
    pairs = (divmod(n, count) for n in range(step * size, (step + 1) * size))
    return [documents[_epoch_order(count, recipe.seed, epoch)[index]] for epoch, index in pairs]


@lru_cache(2)
def _epoch_order(count: int, seed: int, epoch: int) -> list[int]:
    generator = torch.Generator().manual_seed(seed * 1_000_003 + epoch)
    return list(torch.randperm(count, generator=generator).tolist())


def _learning_rate(step: int, recipe: Recipe) -> float:
    peak, warmup = recipe.learning_rate, recipe.warmup
    if step < warmup:
        return peak * (step + 1) / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (recipe.steps - warmup))) / 2
    return FINAL_RATE + (peak - FINAL_RATE) * cosine


def _optimizer(network: Network, recipe: Recipe) -> torch.optim.AdamW:
    groups: dict[float, list[tuple[str, torch.nn.Parameter]]] = {WEIGHT_DECAY: [], 0.0: []}
    for name, parameter in network.named_parameters():
        is_exempt = any(word in name for word in ("norm", "bias", "scale", "latents"))
        groups[0.0 if is_exempt else WEIGHT_DECAY].append((name, parameter))
    listed = [{"params": named, "weight_decay": decay} for decay, named in groups.items()]
    return torch.optim.AdamW(listed, recipe.learning_rate, fused=True)


def _save_state(
    path: Path, network: Network, optimizer: torch.optim.AdamW, losses: list[float]
) -> None:
    """Writes one file, so that an interruption leaves either this state or the one before."""
    tensors = {f"network/{key}": value for key, value in network.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{key}": value for key, value in state.items()}
    with replacing(path) as temporary:
        tensors["run/losses"] = torch.tensor(losses, dtype=torch.float64)
        write_tensors(temporary, {key: value.cpu() for key, value in tensors.items()})


def _load_state(path: Path, network: Network, optimizer: torch.optim.AdamW) -> list[float]:
    """Restores a stopped run, if there is one, and returns the loss of each step that it took."""
    if not path.exists():
        return []
    parts: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in read_tensors(path).items():
        part, _, name = key.partition("/")
        parts.setdefault(part, {})[name] = tensor
    with reported_as(f"{path} is not this run's state", KeyError, RuntimeError, ValueError):
        network.load_state_dict(parts.pop("network"))
        losses: list[float] = parts.pop("run")["losses"].tolist()
        state = {int(index): tensors for index, tensors in parts.items()}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return losses
