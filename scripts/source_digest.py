"""The digest of a native library's sources, which setup.py makes the library's build id.

`make gpu-check` looks for it in a library that is already built. Dates would not do, since copying
a checkout to another machine changes them.
"""

import hashlib
from pathlib import Path

CSRC = Path(__file__).resolve().parents[1] / "csrc"
PATTERNS = {
    "_cpu": ("*.cpp", "*.h", "cpu/**/*.cpp", "cpu/**/*.h", "cpu/**/*.inc"),
    "_cuda": ("*.h", "cuda/*.cu", "cuda/*.cuh"),
}


def source_digest(library: str) -> bytes:
    digest = hashlib.blake2b(digest_size=20)
    for path in sorted(path for pattern in PATTERNS[library] for path in CSRC.glob(pattern)):
        digest.update(f"{path.relative_to(CSRC)}\0".encode() + path.read_bytes())
    return digest.digest()
