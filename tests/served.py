"""A tiny model that writes bytes, and a server for it in a thread of this process."""

import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

import openai
import tokenizers
import transformers
import uvicorn
from tiny import build

from lowbit.serve.app import create_app, reserve
from lowbit.serve.service import Service
from lowbit.serve.settings import Settings

SPECIALS = ["<pad>", "<s>", "</s>"]
TEMPLATE = "<s>{% for m in messages %}{{ m.role + ': ' + m.content }}</s>{% endfor %}assistant: "


def byte_tokenizer(template=TEMPLATE):
    """Each byte is a token, so most characters take several. Both it and its template add a BOS."""
    names = [*SPECIALS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({name: token for token, name in enumerate(names)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.decoder = tokenizers.decoders.ByteLevel()
    roles = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIALS))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **roles)


def byte_model(**changes):
    return build(vocab_size=256 + len(SPECIALS), tie_word_embeddings=False, **changes)


def save_byte_model(folder, **changes):
    byte_model(**changes).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def wait_until(is_so, seconds=60):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def client_at(port, api_key="none", max_retries=0):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=api_key, max_retries=max_retries)


def send(port, path, body=None, **headers):
    """The open connection, for a test that wants to see the wire or to walk away."""
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("GET" if body is None else "POST", path, body, headers)
    return connection


def fetch(*request, **headers):
    with closing(send(*request, **headers)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


@contextmanager
def serving(model, processor, api_key=None, **settings):
    with (
        closing(Service(model, processor, "tiny", Settings(**settings))) as service,
        reserve("127.0.0.1", 0) as listener,
    ):
        server = uvicorn.Server(
            uvicorn.Config(create_app(service, api_key), log_config=None, timeout_graceful_shutdown=1)
        )
        thread, port = threading.Thread(target=server.run, args=([listener],)), listener.getsockname()[1]
        thread.start()
        try:
            wait_until(lambda: server.started)
            with client_at(port, api_key or "none") as client:
                yield SimpleNamespace(service=service, port=port, client=client)
        finally:
            server.should_exit = True
            thread.join()
