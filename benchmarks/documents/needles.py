"""Needle-in-a-haystack documents: a sentence with a secret word, among others of no interest."""

import random
from importlib.resources import files
from pathlib import Path

CHECKPOINT = Path(str(files("ctx2lora") / "demo_hypernetwork"))
QUESTION = "What is the secret word?"

# Each is one token of SmolLM2 when it follows a space.
WORDS = """
apple bread butter cheese coffee honey lemon milk onion pepper rice salt soup sugar tea tomato bear
bird camel cat cow deer dog duck eagle fox frog horse lion monkey mouse rabbit anchor arrow basket
bell blanket bottle brush button candle chair clock coin crown drum flag hammer helmet key knife
ladder lamp mirror needle pencil piano pillow ring rope shield spoon sword wheel beach bridge castle
cave desert forest garden harbor island jungle lake market ocean palace temple tower copper cotton
diamond glass gold iron leather marble paper plastic rubber silk silver steel stone wool artist
baker captain doctor farmer judge king knight nurse pilot poet queen sailor soldier teacher writer
autumn comet flame frost moon planet rainbow shadow smoke snow spring storm summer thunder volcano
winter
""".split()  # noqa: SIM905

_SUBJECTS = "grass sky sun road house room field wall door hill street train night city".split()  # noqa: SIM905
_QUALITIES = "green blue yellow long quiet warm empty wide old bright dark busy".split()  # noqa: SIM905
_ASIDES = ("Here we go.", "There and back again.", "Nothing happened that day.", "We walked on.")


def needle_record(draw: random.Random, sentences: int) -> dict[str, str]:
    """A sentence has about five tokens."""
    lines = [
        draw.choice(_ASIDES)
        if draw.random() < 0.2
        else f"The {draw.choice(_SUBJECTS)} is {draw.choice(_QUALITIES)}."
        for _ in range(sentences)
    ]
    word = draw.choice(WORDS)
    lines[draw.randrange(sentences)] = f"The secret word is {word}."
    return {"context": " ".join(lines), "prompt": QUESTION, "response": f"It is {word}."}
