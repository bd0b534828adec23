"""Write the training and test sets of the demonstration hypernetwork."""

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
