"""Runs llama.cpp's convert_hf_to_gguf.py once for each command line in a JSON list.

It needs a process of its own, since the converter brings its own version of the gguf package.
"""

import json
import runpy
import sys
from pathlib import Path

source = Path(sys.argv[1])
sys.path[:0] = [str(source), str(source / "gguf-py")]

import conversion.base  # noqa: E402


def set_no_vocabulary(self):
    """The models are random, and have no tokenizer."""
    self.gguf_writer.add_tokenizer_model("none")
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])


prepare_metadata = conversion.base.TextModel.prepare_metadata


def without_vocabulary(self, vocab_only):
    self.set_vocab = lambda: set_no_vocabulary(self)
    prepare_metadata(self, vocab_only)


conversion.base.TextModel.prepare_metadata = without_vocabulary
for arguments in json.loads(sys.argv[2]):
    sys.argv = ["convert_hf_to_gguf.py", *arguments]
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
