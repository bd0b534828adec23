r"""Writes the training and test sets of the demonstration hypernetwork.

These commands made `ctx2lora/demo_hypernetwork`, in 8 minutes on 2 cores, and test it:

    python scripts/write_needles.py needles
    ctx2lora doc train HuggingFaceTB/SmolLM2-135M-Instruct needles/train.jsonl -o checkpoint \
        --loss cross-entropy --last-layers 2 --rank 4 --exit-layer 2 --width 96 \
        --projection-width 256 --blocks 2 --heads 3 --head-size 32 --chunk-tokens 64 --scale-b 1 \
        --steps 1800 --learning-rate 2.5e-4 --warmup 50
    ctx2lora doc eval checkpoint needles/test.jsonl --max-new-tokens 8

The loss stays near chance for a few hundred steps and then falls. A higher rate lengthens that
wait. The test documents are new, but have the same 128 words. On 200 of them with 1, 4 and 8
chunks each, the checkpoint recalls every word, and another document's adapter at most 1.5%.
"""

import argparse
import json
import random
from pathlib import Path

from ctx2lora.bench.documents.needles import needle_record
from ctx2lora.io.writing import write_text


def write_sets(folder: Path) -> None:
    """At 64 tokens a chunk, the test set has 200 documents each of 1, 4 and 8 chunks."""
    draw = random.Random(0)
    lengths = [(3, 9)] * 6 + [(10, 22), (10, 22), (23, 48), (49, 97)]
    train = [needle_record(draw, draw.randint(*draw.choice(lengths))) for _ in range(6000)]
    seen, test = {record["context"] for record in train}, []
    for sentences in (8, 42, 93):
        fresh = (needle_record(draw, sentences) for _ in range(400))
        test += [record for record in fresh if record["context"] not in seen][:200]
    for name, records in (("train", train), ("test", test)):
        write_text(folder / f"{name}.jsonl", "".join(json.dumps(each) + "\n" for each in records))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_sets(parser.parse_args().folder)
