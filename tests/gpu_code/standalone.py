"""Building and driving the kernels as programs without torch, under ASan and UBSan."""

import io
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from kernel_cases import DTYPES

from ctx2lora_kernels.moe.routing import checked_rule

HARNESS = Path(__file__).parent / "harness"
CSRC = Path(__file__).parents[2] / "csrc"
SANITIZED = ["-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
AS_RELEASED = ["-O3", "-ffp-contract=fast"]
# The compiler with its flags, and an emulator. `make release-check` runs the last two.
TOOLCHAINS = {
    "gcc": (["g++", *SANITIZED], []),
    "clang": (["clang++-19", *AS_RELEASED], []),
    "aarch64": (["aarch64-linux-gnu-g++", "-static", *AS_RELEASED], ["qemu-aarch64"]),
}
TOOLCHAIN = os.environ.get("TOOLCHAIN", "gcc")
COMPILER, EMULATOR = TOOLCHAINS[TOOLCHAIN]


class Crash(Exception):
    pass


def build(folder, sources, csrc=CSRC, defines=(), name="kernels"):
    """Links every object in the folder, so a second build there replaces only what it lists."""

    def compile_one(source):
        target = folder / f"{source.stem}.o"
        flags = [
            "-std=c++20",
            "-fno-strict-aliasing",
            "-Wno-psabi",
            "-U_FORTIFY_SOURCE",
            f"-I{csrc}",
        ]
        subprocess.run([*COMPILER, *flags, *defines, "-c", source, "-o", target], check=True)

    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        list(compilers.map(compile_one, sources))
    objects = folder.glob("*.o")
    subprocess.run([*COMPILER, *objects, "-pthread", "-o", folder / name], check=True)
    return folder / name


class Program:
    def __init__(self, path, backwards=False, isa=""):
        self.path, self.backwards, self.isa = path, backwards, isa

    def run(self, op, dtype=torch.float32, **values):
        """Returns the tensors as the op left them."""
        values |= {"dtype": DTYPES.index(dtype), "backwards": self.backwards}
        kinds = {float: torch.float64, int: torch.int64, bool: torch.int64}
        tensors = {
            name: torch.as_tensor(v, dtype=kinds.get(type(v)))
            for name, v in values.items()
            if v is not None
        }
        message = b"".join(
            f"{name} {t.nbytes}\n".encode()
            + t.contiguous().flatten().view(torch.uint8).numpy().tobytes()
            for name, t in tensors.items()
        )
        environment = os.environ | {"CTX2LORA_CPU_ISA": self.isa, "ASAN_OPTIONS": "detect_leaks=0"}
        done = subprocess.run(
            [*EMULATOR, self.path, op],
            input=message,
            capture_output=True,
            env=environment,
            timeout=300,
        )
        if done.returncode:
            raise Crash(done.stderr.decode()[:2000])
        reply = io.BytesIO(done.stdout)
        for line in iter(reply.readline, b""):
            name, size = line.decode().split()
            if data := bytearray(reply.read(int(size))):
                tensors[name] = torch.frombuffer(data, dtype=tensors[name].dtype).view(
                    tensors[name].shape
                )
        return tensors

    def lora(self, p, fused=True, rank_hint=None):
        """Outputs, and the number of launches. CUDA adds to the base product; the CPU redoes it."""
        case, values = p.case, {}
        for i, (weight, bias) in enumerate(zip(p.weights, p.biases, strict=True)):
            values |= {
                f"out{i}": F.linear(p.x, weight, bias),
                f"width{i}": len(weight),
                f"bias{i}": bias,
            }
            values[f"weight{i}"] = weight.T if case.transposed else weight
        after = self.run(
            "lora", p.x.dtype, **values, x=p.x, inputs=case.inputs, transposed=case.transposed,
            tokens=len(case.ids) * case.length, length=case.length, slots=p.rows.segments.ids,
            factors=p.pool.factors, pool_size=len(p.pool.factors), table=p.pool.table,
            slot_count=p.pool.num_slots, projections=len(p.weights),
            fused=fused, rank_hint=rank_hint or max(case.ranks), launches=0,
        )  # fmt: skip
        return [after[f"out{i}"] for i in range(len(p.weights))], int(after["launches"])

    def route(
        self,
        logits,
        k,
        scoring="softmax",
        bias=None,
        groups=1,
        top_groups=None,
        group_score="max",
        renormalize=False,
        scale=1.0,
    ):
        tokens, experts = logits.shape
        rule = checked_rule(
            experts, k, scoring, groups, top_groups, group_score, renormalize, scale
        )
        outs = {"weights": torch.zeros(tokens, k), "ids": torch.full((tokens, k), -1)}
        after = self.run(
            "route",
            logits.dtype,
            logits=logits,
            bias=bias,
            tokens=tokens,
            experts=experts,
            **rule._asdict(),
            **outs,
        )
        return after["weights"], after["ids"]

    def sort(self, ids, experts):
        sizes = {"order": ids.numel(), "counts": experts, "offsets": experts + 1}
        outs = {name: torch.full((size,), -1, dtype=torch.int32) for name, size in sizes.items()}
        after = self.run("sort", ids=ids, pairs=ids.numel(), experts=experts, **outs)
        return tuple(after[name] for name in sizes)
