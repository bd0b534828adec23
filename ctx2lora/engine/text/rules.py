"""How text is read, and where an answer ends: the model's way, changed by an adapter's files."""

import threading
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ctx2lora.adapters.text_files import (
    GENERATION_FILE,
    TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
    VOCABULARY_FILES,
    TextFiles,
)
from ctx2lora.checkpoints.generation_config import end_tokens, template_for
from ctx2lora.engine.text.adapter_tokenizer import load_adapter_tokenizer, settle
from ctx2lora.engine.text.detokenizer import Spelling, make_spelling
from ctx2lora.engine.text.grammar import GrammarCompiler
from ctx2lora.engine.text.memo import Memo
from ctx2lora.engine.text.opening import calls_in
from ctx2lora.engine.text.template_trial import TemplateProcess
from ctx2lora.errors import Ctx2LoraError, prefixed, require_whole
from ctx2lora.io.files import decode_text, parse_object
from ctx2lora.io.tables import checked_text

TOKENIZERS_KEPT = 16  # each takes up to a few hundred MB, and a second to load
# A server limits these for each adapter, since every step looks for them all.
MAX_END_TOKENS, MAX_STOP_CHARACTERS = 1024, 4096
_READ_HERE = (TEMPLATE_FILE, TOOL_TEMPLATE_FILE, GENERATION_FILE)  # and not by the tokenizer
_LOADING = threading.Lock()  # so that a burst of new tokenizers takes the memory of one


class TextRules(NamedTuple):
    tokenizer: Any  # None if there is none
    spelling: Spelling | None
    chat_template: Any
    end_tokens: frozenset[int]
    stops: tuple[str, ...]
    grammars: GrammarCompiler
    template_process: TemplateProcess | None = None  # renders a template that we cannot trust
    response_template: Mapping[str, Any] | None = None


class RuleBook:
    """Gives each adapter's rules. If it `is_shared`, no adapter may hold up the others."""

    def __init__(self, model: Any, tokenizer: Any, is_shared: bool = False) -> None:
        if tokenizer is not None:
            settle(tokenizer)
        ends = frozenset(token for token in end_tokens(model, tokenizer) if token >= 0)
        self._base = _plain_rules(tokenizer, getattr(tokenizer, "chat_template", None), ends)
        self._is_shared, self._template_process = is_shared, TemplateProcess()
        self._config, self._tokenizers = model.config, Memo[Hashable, TextRules](TOKENIZERS_KEPT)

    def rules_for(self, files: TextFiles) -> TextRules:
        """The rules of an adapter with these files. Its end tokens are added to the model's."""
        others = tuple(f for f in files.items() if f[0] not in _READ_HERE)
        rules = self._base
        if others:
            load = partial(_with_tokenizer, rules, self._config, self._is_shared, dict(others))
            rules = self._tokenizers.get(others, load)
        if TEMPLATE_FILE in files and (template := _text(files, TEMPLATE_FILE)):
            rules = rules._replace(chat_template=template)
        if TOOL_TEMPLATE_FILE in files and (template := _text(files, TOOL_TEMPLATE_FILE)):
            default = template_for(rules.chat_template, has_tools=False)
            rules = rules._replace(chat_template={"default": default, "tool_use": template})
        if GENERATION_FILE in files:
            config = parse_object(_text(files, GENERATION_FILE), GENERATION_FILE)
            with prefixed(GENERATION_FILE):
                ends = (require_whole("eos_token_id", n, -1) for n in _all(config, "eos_token_id"))
                stops = (checked_text(s, "a stop string") for s in _all(config, "stop_strings"))
                rules = rules._replace(
                    end_tokens=rules.end_tokens.union(ends) - {-1}, stops=tuple(stops)
                )
                if self._is_shared:
                    _require_few_ends(rules)
        if self._is_shared and rules.chat_template != self._base.chat_template:
            rules = rules._replace(template_process=self._template_process)
        return rules._replace(response_template=_response_template(rules, self._base))


def _response_template(rules: TextRules, base: TextRules) -> Mapping[str, Any] | None:
    """The model's template is dropped if the adapter's chat template asks for another format."""
    template = getattr(rules.tokenizer, "response_template", None)
    if not isinstance(template, Mapping):
        return None
    calls, base_calls = (calls_in(template_for(r.chat_template, True)) for r in (rules, base))
    is_inherited = template == getattr(base.tokenizer, "response_template", None)
    return None if is_inherited and calls not in (None, base_calls) else template


def _require_few_ends(rules: TextRules) -> None:
    if len(rules.end_tokens) > MAX_END_TOKENS:
        raise Ctx2LoraError(f"it has over {MAX_END_TOKENS} end tokens")
    if sum(map(len, rules.stops)) > MAX_STOP_CHARACTERS:
        raise Ctx2LoraError(f"its stop strings have over {MAX_STOP_CHARACTERS} characters")


def _text(files: TextFiles, name: str) -> str:
    return decode_text(files[name].data, name)


def _all(config: Mapping[str, Any], name: str) -> list[Any]:
    value = config.get(name)
    return value if isinstance(value, list) else [] if value is None else [value]


def _with_tokenizer(base: TextRules, config: Any, is_shared: bool, files: TextFiles) -> TextRules:
    if base.tokenizer is None and files.keys().isdisjoint(VOCABULARY_FILES):
        return base
    with _LOADING:
        tokenizer = load_adapter_tokenizer(files, base.tokenizer, config, is_shared)
    ends = base.end_tokens | ({tokenizer.eos_token_id} - {None})
    return _plain_rules(tokenizer, tokenizer.chat_template or base.chat_template, ends)


def _plain_rules(tokenizer: Any, chat_template: Any, ends: frozenset[int]) -> TextRules:
    spelling = None if tokenizer is None else make_spelling(tokenizer)
    return TextRules(tokenizer, spelling, chat_template, ends, (), GrammarCompiler(tokenizer, ends))
