"""Names of transformers and accelerate that we read with a default, or set, or override.

If one of them moved, no error would come, and results would change.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

import ctx2lora

# By the module that must go on using each as an attribute or a function.
NAMES = {
    "transformers.integrations.moe": [
        "_apply_gate",
        "_apply_post_expert_norm",
        "_experts_implementation",
        "_is_expert_parallel",
        "has_gate",
        "has_post_expert_norm",
    ],
    "transformers.configuration_utils": [
        "_attn_implementation",
        "_experts_implementation_internal",
        "is_encoder_decoder",
    ],
    "transformers.generation.utils": [
        "_compile_all_devices",
        "_prepare_static_cache",
        "_tp_size",
        "get_compiled_call",
        "reorder_cache",
    ],
    "transformers.modeling_rope_utils": ["original_max_seq_len", "rope_type"],
    "transformers.models.whisper.generation_whisper": ["_need_fallback", "generate_with_fallback"],
    "transformers.models.phi3.modeling_phi3": ["original_max_position_embeddings"],
    "transformers.models.gemma2.modeling_gemma2": [
        "attn_logit_softcapping",
        "embed_scale",
        "final_logit_softcapping",
    ],
    "transformers.models.gemma3n.modeling_gemma3n": ["is_kv_shared_layer"],
    "transformers.utils.output_capturing": ["output_capturing_hook"],
    "accelerate.hooks": ["_hf_hook", "_old_forward", "execution_device"],
}


def names_in(module):
    """Comments and docstrings do not count."""
    for node in ast.walk(ast.parse(inspect.getsource(importlib.import_module(module)))):
        match node:
            case ast.Attribute(attr=name) | ast.FunctionDef(name=name):
                yield name
            case ast.AnnAssign(target=ast.Name(id=name)):
                yield name
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=name), *_]):
                yield name


@pytest.mark.parametrize("module", NAMES)
def test_the_library_still_uses_them(module):
    assert set(NAMES[module]) - set(names_in(module)) == set()


def test_every_private_name_that_has_a_default_is_listed():
    package = Path(ctx2lora.__file__).parent
    files = (path for path in package.rglob("*.py") if "integrations" not in path.parts)
    pattern = re.compile(r'(?:getattr|hasattr)\([^"\n]*(?:"\w+", None\), )?"(_[a-z]\w*)"')
    used = {name for path in files for name in pattern.findall(path.read_text())}
    listed = {name for names in NAMES.values() for name in names}
    assert "_is_expert_parallel" in used
    assert used - listed == {"_fields"}  # which is Python's, of a named tuple


def test_whisper_still_asks_for_each_row_whether_to_try_it_again():
    mixin = WhisperGenerationMixin
    assert list(inspect.signature(mixin._need_fallback).parameters)[3] == "index"
    assert "self._need_fallback(" in inspect.getsource(mixin.generate_with_fallback)
    assert "self.generate_with_fallback(" in inspect.getsource(mixin.generate)
