"""The server, through OpenAI's own client where that can say what a test needs."""

import base64
import io
import json
import random
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
import tiny_vision
import torch
from served import byte_model, byte_tokenizer, client_at, fetch, save_byte_model, send, serving, wait_until

import lowbit
from lowbit.cli import main
from lowbit.hf import forward

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /v1/completions

CHAT, TOKENIZER = "/v1/chat/completions", byte_tokenizer()
HELLO = [{"role": "user", "content": "Hello"}]
UNIT = {"type": "object", "properties": {"unit": {"$ref": "#/$defs/unit"}, "hot": {"type": "boolean"}}}
UNIT |= {"$defs": {"unit": {"enum": ["°C", "°F"]}}, "required": ["unit", "hot"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": UNIT}}]
TOOLS += [{"type": "function", "function": {"name": "clock"}}]


@pytest.fixture(scope="module")
def model():
    return lowbit.optimize_model(byte_model())


@pytest.fixture(scope="module")
def server(model):
    with serving(model, TOKENIZER, max_body_mb=1) as server:
        yield server


@pytest.fixture(scope="module", params=["batched", "one at a time"])
def either(request, server):
    if request.param == "batched":
        yield server
        return
    with serving(lowbit.optimize_model(byte_model(), optimize_llm=False), TOKENIZER) as general:
        assert general.service.batcher is None
        yield general


def chat(server, messages=HELLO, **options):
    return server.client.chat.completions.create(model="tiny", messages=messages, **{"max_tokens": 30} | options)


def complete(server, prompt, **options):
    return server.client.completions.create(model="tiny", prompt=prompt, **options)


def said(answer):
    return [choice.message.content for choice in answer.choices]


def generated(model, ids, count, **options):
    return model.generate(torch.tensor([ids]), max_new_tokens=count, **options)[0, len(ids) :].tolist()


def metric(server, name):
    return float(re.search(rf"^lowbit_{name} (.*)", fetch(server.port, "/metrics")[1], re.MULTILINE)[1])


def test_greedy_answers_are_generate_s_with_one_bos(either):
    ids = TOKENIZER("user: Hello</s>assistant: ").input_ids
    assert ids.count(TOKENIZER.bos_token_id) == 1
    tokens = generated(either.service.model, ids, 30)
    expected, answer = TOKENIZER.decode(tokens, skip_special_tokens=True), chat(either, temperature=0)
    assert (said(answer), answer.choices[0].finish_reason) == ([expected], "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids), 30)
    for prompt in (ids, TOKENIZER.decode(ids), TOKENIZER.decode(ids[1:])):
        assert complete(either, prompt, max_tokens=30, temperature=0).choices[0].text == expected


def test_streamed_text_equals_unstreamed_though_characters_are_split(either, monkeypatch):
    monkeypatch.setattr("lowbit.serve.worker.FLUSH_SECONDS", 0)
    bias = dict.fromkeys(TOKENIZER.encode("é€", add_special_tokens=False), 100)
    options = {"seed": 1, "n": 2, "temperature": 2, "max_tokens": 60, "logit_bias": bias, "logprobs": True}
    whole = chat(either, **options)
    *chunks, last = chat(either, stream=True, stream_options={"include_usage": True}, **options)
    assert "é" in said(whole)[0] and len(set(said(whole))) == 2
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        first, *parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert first.delta.role == "assistant" and len(parts) > 20
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        spelt = bytes(byte for part in parts for entry in part.logprobs.content for byte in entry.bytes)
        assert spelt.decode(errors="replace") == choice.message.content


def test_an_answer_ends_at_a_stop_string_or_the_end_token(either):
    options = {"seed": 2, "logit_bias": dict.fromkeys(TOKENIZER.encode("abcdefgh", add_special_tokens=False), 100)}
    (text,) = said(chat(either, **options))
    stop = text[9:13]
    stopped, place = chat(either, stop=["never", stop], **options), text.index(stop)
    assert (said(stopped), stopped.choices[0].finish_reason) == ([text[:place]], "stop")
    assert stopped.usage.completion_tokens == place + len(stop)
    chunks = chat(either, stop=stop, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text[:place]
    ended, unended = (chat(either, logit_bias={2: 100}, extra_body={"ignore_eos": it}) for it in (False, True))
    assert (said(ended), ended.choices[0].finish_reason, ended.usage.completion_tokens) == ([""], "stop", 1)
    assert unended.usage.completion_tokens == 30


def test_logprobs_are_the_model_s_for_each_of_several_prompts(either):
    answer = complete(either, ["one", "another"], max_tokens=4, temperature=0, logprobs=3, n=2)
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3] and answer.usage.prompt_tokens == 12
    for prompt, choice in zip(["one", "another"], answer.choices[1::2]):
        ids, model = TOKENIZER(prompt).input_ids, either.service.model
        logits = model(torch.tensor([ids + generated(model, ids, 3)])).logits[0, -4:]
        best = logits.log_softmax(-1).topk(3).values
        assert choice.logprobs.token_logprobs == pytest.approx(best[:, 0].tolist(), abs=0.02)
        assert list(choice.logprobs.top_logprobs[0].values()) == pytest.approx(best[0].tolist(), abs=0.02)


def test_penalties_stop_repeats(server):
    options = {"temperature": 0, "max_tokens": 60, "logprobs": True, "extra_body": {"ignore_eos": True}}
    plain, penalised = (
        {entry.token for entry in chat(server, **options, **more).choices[0].logprobs.content}
        for more in ({}, {"presence_penalty": 2, "frequency_penalty": 2})
    )
    assert len(plain) < len(penalised) == 60


def test_a_seeded_request_gives_one_answer_cold_warm_and_beside_others(server):
    def ask(seed):
        return chat(server, [{"role": "user", "content": "A long story. " * 20}], seed=seed, top_p=0.9, max_tokens=99)

    cold, warm = ask(7), ask(7)
    with ThreadPoolExecutor(8) as pool:
        crowd = list(pool.map(ask, range(8)))
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (cold, warm)] == [0, 256]
    assert said(cold) == said(warm) == said(crowd[7]) != said(crowd[6])


def test_json_follows_its_schema(either):
    shape = {"type": "json_schema", "json_schema": {"name": "reading", "schema": UNIT}}
    for choice in chat(either, response_format=shape, n=3, max_tokens=99).choices:
        value = json.loads(choice.message.content)
        assert choice.finish_reason == "stop" and value["unit"] in ("°C", "°F") and type(value["hot"]) is bool
    assert said(chat(either, response_format={"type": "json_object"}))[0].startswith("{")


def test_a_tool_is_called_streamed_and_sent_back(server):
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}, "seed": 0}
    (choice,) = chat(server, max_tokens=99, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments).keys() == {"unit", "hot"}
    with server.client.chat.completions.stream(model="tiny", messages=HELLO, **options) as stream:
        assert (
            stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments == call.function.arguments
        )
    back = [*HELLO, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "21"}]
    assert chat(server, back, tools=TOOLS[1:], tool_choice="required", max_tokens=40).choices[0].message.tool_calls


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


MALFORMED = [
    (b"{", 400, "not JSON"),
    (b"[]", 400, "JSON object"),
    (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "not JSON"),
    (b'{"messages": "\xff"}', 400, "UTF-8"),
    (b"[" * 5000, 400, "not JSON"),
    (b" " * (2**20 + 1), 413, "limit of 1 MiB"),
    ({"messages": []}, 400, "messages"),
    ({"messages": [{"role": "king", "content": "a"}]}, 400, "messages.0.role"),
    (user(None), 400, "needs content"),
    (user([image("data:image/png;base64,")]), 400, "takes no images"),
    (user("a" * 800) | {"stream": True}, 400, "has 819 tokens, but the model's context is 700"),
    (user("a" * 500_000), 400, "over .* tokens, but the model's context is 700"),
    ({"max_tokens": 690}, 400, "24 tokens and asks for 690 more"),
    ({"max_tokens": 0}, 400, "max_tokens"),
    ({"temperature": -1}, 400, "temperature"),
    ({"temprature": 1}, 400, "temprature: This parameter is not supported"),
    ({"stop": [""]}, 400, "stop"),
    ({"logit_bias": {"259": 1}}, 400, "from 0 to 258"),
    ({"top_logprobs": 2}, 400, "needs logprobs"),
    ({"tool_choice": "required"}, 400, "not among the tools"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "cat"}}}}, 400, "schema cannot"),
    ({"model": "other"}, 404, "only the model tiny"),
]


def encoded(body):
    return body if isinstance(body, bytes) else json.dumps({"messages": HELLO} | body).encode()


@pytest.mark.parametrize(("body", "status", "message"), MALFORMED, ids=range(len(MALFORMED)))
def test_a_bad_request_is_told_why(server, body, status, message):
    code, text = fetch(server.port, CHAT, encoded(body))
    error = json.loads(text)["error"]
    assert code == status and re.search(message, error["message"]) and {"type", "param", "code"} <= error.keys()


@pytest.mark.parametrize(("prompt", "message"), [([5, 259], "from 0 to 258"), ([[]], "empty"), ([], "prompt")])
def test_a_bad_list_of_tokens_is_told_why(server, prompt, message):
    with pytest.raises(openai.BadRequestError, match=message):
        complete(server, prompt)


def test_a_body_of_unstated_length_is_limited_too(server):
    assert fetch(server.port, CHAT, iter([b" " * 2**19] * 3))[0] == 413


def test_the_key_guards_all_but_health(model):
    with serving(model, TOKENIZER, api_key="sesame") as server:
        assert (
            [card.id for card in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]
        )
        assert chat(server).choices and fetch(server.port, "/health")[0] == 200
        for path, body in ((CHAT, b"{}"), ("/v1/completions", b"{}"), ("/v1/models", None), ("/metrics", None)):
            assert (
                fetch(server.port, path, body)[0] == fetch(server.port, path, body, Authorization="Bearer é")[0] == 401
            )
        assert "Not Found" in json.loads(fetch(server.port, "/v1/embeddings", b"{}")[1])["error"]["message"]


class Turnstile:
    """Lets a test hold the worker before each step."""

    def __init__(self, batcher):
        self.arrivals, self._passes, self._step = 0, threading.Semaphore(0), batcher.step
        batcher.step = self

    def __call__(self):
        self.arrivals += 1
        if not self._passes.acquire(timeout=10):  # the test has failed
            self.let_through(9999)
        self._step()

    def let_through(self, steps):
        for _ in range(steps):
            self._passes.release()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("phase", "steps"), [("queued", 0), ("prefill", 2), ("decode", 20)])
def test_work_stops_within_a_step_of_the_client_s_leaving(model, phase, steps, stream):
    with serving(model, TOKENIZER, max_running=1, max_queue=1, prefill_tokens=20, lookahead=0) as server:
        service, body = server.service, encoded(user("a" * 200) | {"stream": stream, "ignore_eos": True})
        turnstile, connections = Turnstile(service.batcher), [send(server.port, CHAT, body)]
        turnstile.let_through(steps)
        wait_until(lambda: turnstile.arrivals == steps + 1)
        (choice,) = service.worker.open
        assert (choice.written > 0) == (phase == "decode")
        if phase == "queued":
            connections.append(send(server.port, CHAT, body))
            wait_until(lambda: not service.worker._orders.empty())
            with pytest.raises(openai.RateLimitError, match="2 places are taken"):
                chat(server)
        for connection in connections:
            connection.close()
        wait_until(lambda: f'status="499"}} {len(connections)}' in fetch(server.port, "/metrics")[1])
        turnstile.let_through(999)
        wait_until(lambda: not service.worker.open)
        assert turnstile.arrivals == steps + 1 and metric(server, "cache_blocks_used") == 0
        assert chat(server).choices


def test_a_crowd_with_bad_and_fickle_clients_disturbs_no_answer_and_leaks_no_block(model, server):
    requests = [user("ab" * length) | {"seed": length, "max_tokens": 120} for length in (1, 30, 50, 80)]
    expected = [json.loads(fetch(server.port, CHAT, encoded(request))[1])["choices"] for request in requests]
    block = server.service.batcher.predictor.engine.pool.take().nbytes

    def visit(seed):
        chance = random.Random(seed)
        kind, index = chance.random(), chance.randrange(len(requests))
        if kind < 0.15:
            assert 400 <= fetch(crowded.port, CHAT, encoded(chance.choice(MALFORMED)[0]))[0] < 500
        elif kind < 0.3:
            with closing(send(crowded.port, CHAT, encoded(requests[index] | {"stream": True}))) as connection:
                connection.getresponse().read(chance.randrange(600))
        else:
            assert json.loads(fetch(crowded.port, CHAT, encoded(requests[index]))[1])["choices"] == expected[index]

    with serving(model, TOKENIZER, cache_gb=11 * block / 2**30) as crowded, ThreadPoolExecutor(12) as pool:
        list(pool.map(visit, range(60)))
        wait_until(lambda: metric(crowded, "running") == metric(crowded, "waiting") == 0)
        assert metric(crowded, "cache_blocks_used") == 0 < metric(crowded, "preemptions_total")


def test_a_fault_of_ours_fails_its_request_and_not_the_next(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(server.service.batcher.predictor.engine, "logits", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            chat(server)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(chat(server, stream=True))
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr(server.service, "_decode", lambda _: 1 / 0)
        chat(server)
    assert chat(server).choices


def data_url(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize("kind", ["smolvlm", "phi3_v", "smolvlm with its own mask"])
def test_each_image_gets_its_own_answer(kind, monkeypatch):
    model, processor = getattr(tiny_vision, kind.split()[0])()
    model, words = lowbit.optimize_model(model), "w5 w6 " * 40
    if "mask" in kind:
        monkeypatch.setattr(
            "lowbit.hf.serving.forward", type("", (), {"UNDERSTOOD": forward.UNDERSTOOD - {"inputs_embeds"}})
        )
    with serving(model, processor) as server:
        answers = []
        for seed in (0, 1, 0):
            picture = tiny_vision.picture(64, 40, seed)
            parts = [image(data_url(picture)), {"type": "text", "text": words}]
            answers.append(chat(server, **user(parts), temperature=0, max_tokens=8, logprobs=True))
            turn = [{"role": "user", "content": [{"type": "image"}, parts[1]]}]
            text = processor.apply_chat_template(turn, add_generation_prompt=True)
            inputs = processor(text=text, images=[picture], return_tensors="pt")
            tokens = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
            assert said(answers[-1]) == [processor.decode(tokens, skip_special_tokens=True)]
        first, other, again = (answer.choices[0].logprobs for answer in answers)
        assert first == again != other
        reuses = [answer.usage.prompt_tokens_details.cached_tokens > 0 for answer in answers]
        assert reuses == [False, False, server.service.batcher is not None and "mask" not in kind]


def test_images_are_limited_and_never_fetched_or_read_from_disk(tmp_path):
    model, processor = tiny_vision.smolvlm()
    (picture := tiny_vision.picture(30, 30)).save(path := tmp_path / "private.png")
    with (
        serving(lowbit.optimize_model(model), processor, max_images=3, max_pixels=2000) as server,
        socket.create_server(("127.0.0.1", 0)) as host,
    ):
        addresses = [str(path), path.as_uri(), f"http://127.0.0.1:{host.getsockname()[1]}/a.png"]
        cases = [([address], "fetches nothing") for address in addresses] + [(["data:;base64,AAAA"], "not an image")]
        for urls, message in [*cases, ([data_url(picture)] * 3, "pixels"), ([data_url(picture)] * 4, "limit is 3")]:
            with pytest.raises(openai.BadRequestError, match=message):
                chat(server, **user(list(map(image, urls))))
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()


def test_the_command_listens_on_loopback_and_drains_on_sigterm(tmp_path):
    folder = save_byte_model(tmp_path, max_position_embeddings=4000)
    command = [sys.executable, "-m", "lowbit", "serve", folder, "--port", "0", "--name", "tiny", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Serving"))
            client = client_at(int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)[1]))
            options = {"max_tokens": 3000, "stream": True, "extra_body": {"ignore_eos": True}}
            stream = client.chat.completions.create(model="tiny", messages=HELLO, **options)
            process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].choices[0].finish_reason == "length"
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_a_port_in_use_is_reported_before_the_model_is_loaded(server, capsys):
    assert main(["serve", "no-such-model", "--port", str(server.port)]) == 1
    assert f"Cannot listen on 127.0.0.1, port {server.port}" in capsys.readouterr().err
