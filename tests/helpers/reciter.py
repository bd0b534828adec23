"""A server in this process whose model recites what a test gives it, cut at random places."""

import random
import re
import socket
import threading
from contextlib import closing, contextmanager
from itertools import product
from unittest import mock

import openai
import transformers as hf
import uvicorn
from tiny_models import save_adapter, tiny_model
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from ctx2lora import MultiLoraModel
from ctx2lora.engine import sampling
from ctx2lora.engine.executors import paged
from ctx2lora.engine.text.detokenizer import make_spelling
from ctx2lora.engine.text.token_text import token_bytes
from ctx2lora.serve.log import RequestLog
from ctx2lora.serve.routes.app import make_app
from ctx2lora.serve.routes.management import Management
from ctx2lora.serve.service import Service
from ctx2lora.serve.settings import Access, Limits

END = "</s>"
# Pairs of these are tokens, so that a token may reach across the edge of any marker.
_PAIRED = '<>/[]{}":,\n|=_aceklnrt'
_PIECES = ['>\n\n{"', '"}}\n</', 'k>{"', '": {"', "ink>", "l_call>\n", ">\n  "]


def reciting_tokenizer(markers=(), template="{{ messages[0].content }}", **options):
    """`markers` are special tokens. All other markup is spelt in pieces."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [*map("".join, product(_PAIRED, repeat=2)), *_PIECES]
    names = [*sorted(splitter.alphabet()), *(splitter.pre_tokenize_str(p)[0][0] for p in pieces)]
    inner = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    inner.pre_tokenizer, inner.decoder = splitter, decoders.ByteLevel()
    inner.add_special_tokens(
        [AddedToken(each, normalized=False) for each in ("<s>", END, *markers)]
    )
    tokens = {"bos_token": "<s>", "eos_token": END}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=template, **tokens, **options
    )


def model_for(tokenizer):
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 16384, "num_hidden_layers": 1}
    return tiny_model("llama", eos_token_id=tokenizer.eos_token_id, **sizes)


class Reciter:
    """It prefers the first of its texts that can still be said. The engine's masks apply."""

    def __init__(self, tokenizer):
        self.tokenizer, self.texts, self.prompts = tokenizer, [], []
        spelling = make_spelling(tokenizer)
        self._spelt = [token_bytes(spelling, token) for token in range(len(tokenizer))]
        self._special = {text.encode(): token for token, text in spelling.hidden.items()}
        self._at_special = re.compile(b"(%s)" % b"|".join(map(re.escape, self._special)))
        self._random = random.Random(0)

    def will_say(self, *texts):
        self.texts = [(text + END).encode() for text in texts]

    @contextmanager
    def reciting(self):
        def sample(logits, requests):
            for row, request in zip(logits, requests, strict=True):
                self._favour(row, request)
            return sampling.sample(logits, requests)

        with mock.patch.object(paged, "sample", sample):
            yield self

    def _favour(self, logits, request):
        if not request.new_tokens:
            self.prompts.append(self.tokenizer.decode(request.tokens))
        said = b"".join(self._spelt[token] for token in request.new_tokens)
        for rank, text in reversed(list(enumerate(self.texts))):
            rest = text[len(said) :] if text.startswith(said) else b""
            # A model writes a special token whole, so no other token reaches into one.
            rest = next(filter(None, self._at_special.split(rest)), b"")
            if rest in self._special:
                fitting = [self._special[rest]]
            else:
                fitting = [n for n, spelt in enumerate(self._spelt) if rest.startswith(spelt)]
            for token in fitting:
                logits[token] = 10_000 - 1000 * rank + 100 * self._random.random()


@contextmanager
def reciting_server(tokenizer, templates, folder):
    """Each of `templates` is served as an adapter of that name. Gives a `Reciter` with a client."""
    model = MultiLoraModel(model_for(tokenizer))
    save_adapter(model_for(tokenizer), folder, target_modules=["q_proj"])
    for name, template in templates.items():
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        model.load_adapter(folder, name)
    limits = Limits(batch_tokens=4096, drain_seconds=1)
    with (
        closing(Service(model, tokenizer, "base", limits, None)) as service,
        closing(RequestLog()) as log,
        socket.create_server(("127.0.0.1", 0)) as listener,
        Reciter(tokenizer).reciting() as reciter,
    ):
        app = make_app(service, Management(service, None, None), Access(), limits.body_bytes)
        server = uvicorn.Server(uvicorn.Config(log.around(app), log_level="warning"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        reciter.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        reciter.client = openai.OpenAI(base_url=reciter.url, api_key="none", max_retries=0)
        try:
            yield reciter
        finally:
            server.should_exit = True
            thread.join()


def answer(reciter, model, messages, **options):
    """The whole answer, having checked that a stream gives the same."""
    options = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 900} | options
    whole = reciter.client.chat.completions.create(**options)
    deltas = [c.choices[0] for c in reciter.client.chat.completions.create(**options, stream=True)]
    message = whole.choices[0].message
    for field in ("content", "reasoning"):
        streamed = "".join(getattr(each.delta, field, None) or "" for each in deltas)
        assert streamed == (getattr(message, field, None) or "")
    functions = [call.function for each in deltas for call in each.delta.tool_calls or ()]
    for field in ("name", "arguments"):
        streamed = "".join(getattr(function, field) or "" for function in functions)
        assert streamed == "".join(getattr(c.function, field) for c in message.tool_calls or ())
    assert deltas[-1].finish_reason == whole.choices[0].finish_reason
    return whole
