"""Holds `sconce serve` to OpenAI's and Anthropic's own Python packages, which check each reply against their types.

The test `official_python_packages_are_served` in tests/cli/serve starts the server and its models, and runs this file.
"""

import base64
import os
import struct
import unittest
import zlib
from collections.abc import Iterator
from typing import Any, Literal

import anthropic
import openai
import pydantic

URL = os.environ["SCONCE_URL"]
OPENAI = openai.OpenAI(base_url=f"{URL}/v1", api_key="none", max_retries=0, _strict_response_validation=True)
ANTHROPIC = anthropic.Anthropic(base_url=URL, api_key="none", max_retries=0, _strict_response_validation=True)
QUESTION = [{"role": "user", "content": "Q"}]
NUMBER = {"type": "object", "properties": {"a": {"type": "integer"}}}
ADD = {"name": "add", "description": "Adds.", "parameters": NUMBER}


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]
    sure: bool


def png() -> str:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 64, 64, 8, 0, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + bytes(range(64))) * 64))
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")).decode()


def chats(model: str, messages: Any = QUESTION, **more: Any) -> Iterator[Any]:
    """The whole reply, and then the one that the package builds from the stream. So do the next two functions."""
    yield OPENAI.chat.completions.create(model=model, messages=messages, **more)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in OPENAI.chat.completions.create(model=model, messages=messages, **options, **more):
        state.handle_chunk(chunk)
    yield state.current_completion_snapshot


def responses(model: str, given: Any = "Q", **more: Any) -> Iterator[Any]:
    yield OPENAI.responses.create(model=model, input=given, **more)
    with OPENAI.responses.stream(model=model, input=given, **more) as stream:
        events = list(stream)
    response = events[-1].response
    assert "".join(it.delta for it in events if it.type == "response.output_text.delta") == response.output_text
    yield response


def messages(model: str, given: Any = QUESTION, max_tokens: int = 200, **more: Any) -> Iterator[Any]:
    yield ANTHROPIC.messages.create(model=model, messages=given, max_tokens=max_tokens, **more)
    with ANTHROPIC.messages.stream(model=model, messages=given, max_tokens=max_tokens, **more) as stream:
        yield stream.get_final_message()


class Models(unittest.TestCase):
    def test_listing(self) -> None:
        for client in (OPENAI, ANTHROPIC):
            self.assertIn("greeter", [model.id for model in client.models.list()])
            self.assertEqual(client.models.retrieve("thinker").id, "thinker")


class ChatCompletions(unittest.TestCase):
    def test_text_stop_and_cached_tokens(self) -> None:
        first, second = chats("greeter", stop=[" w"])
        for reply in (first, second):
            self.assertEqual((reply.choices[0].message.content, reply.choices[0].finish_reason), ("Hello,", "stop"))
        self.assertEqual(second.usage.prompt_tokens_details.cached_tokens, first.usage.prompt_tokens - 1)

    def test_reasoning_and_logprobs(self) -> None:
        for reply in chats("thinker", logprobs=True, top_logprobs=3):
            choice = reply.choices[0]
            self.assertEqual((choice.message.reasoning_content, choice.message.content), ("Hm", "Yes"))
            self.assertEqual([(it.token, len(it.top_logprobs)) for it in choice.logprobs.content], [("Yes", 3)])

    def test_a_call_and_its_result(self) -> None:
        tools = [{"type": "function", "function": ADD}]
        for reply in chats("caller", tools=tools):
            message = reply.choices[0].message
            (call,) = message.tool_calls
            self.assertEqual((call.function.name, call.function.arguments), ("add", '{"a":1}'))
            history = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "2"}]
            self.assertEqual(next(chats("greeter", history, tools=tools)).choices[0].message.content, "Hello, world")

    def test_schema(self) -> None:
        given: Any = {"model": "tiny", "messages": QUESTION, "response_format": Verdict}
        self.assertIsInstance(OPENAI.chat.completions.parse(**given).choices[0].message.parsed, Verdict)
        with OPENAI.chat.completions.stream(**given) as stream:
            self.assertIsInstance(stream.get_final_completion().choices[0].message.parsed, Verdict)

    def test_picture_and_sampler_settings(self) -> None:
        part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png()}"}}
        sampled = {"max_completion_tokens": 8, "temperature": 2, "extra_body": {"top_k": 9, "min_p": 0.01}}
        replies = [
            it for seed in (1, 2) for it in chats("seeing", [{"role": "user", "content": [part]}], seed=seed, **sampled)
        ]
        a, again, b, _ = (reply.choices[0].message.content for reply in replies)
        self.assertTrue(a == again != b, (a, again, b))
        self.assertGreater(replies[0].usage.prompt_tokens, next(chats("seeing", max_tokens=1)).usage.prompt_tokens)

    def test_errors(self) -> None:
        for stream in (False, True):
            with self.assertRaises(openai.NotFoundError) as missing:
                OPENAI.chat.completions.create(model="absent", messages=QUESTION, stream=stream)
            with self.assertRaises(openai.BadRequestError) as refused:
                OPENAI.chat.completions.create(model="greeter", messages=QUESTION, n=2, stream=stream)
            self.assertEqual((missing.exception.code, refused.exception.param), ("model-not-found", "n"))


class Completions(unittest.TestCase):
    def test_text_stop_and_logprobs(self) -> None:
        given: Any = {"model": "greeter", "prompt": "Q:", "stop": " world", "logprobs": 2}
        choice = OPENAI.completions.create(**given).choices[0]
        self.assertEqual((choice.text, choice.logprobs.tokens), ("Hello,", ["Hello", ","]))
        # The package's type has no room for the null finish_reason of a chunk, which OpenAI sends too.
        lenient = openai.OpenAI(base_url=f"{URL}/v1", api_key="none")
        chunks = [chunk.choices[0] for chunk in lenient.completions.create(**given, stream=True)]
        self.assertEqual(("".join(it.text for it in chunks), chunks[-1].finish_reason), ("Hello,", "stop"))


class Responses(unittest.TestCase):
    def test_reasoning_logprobs_and_cached_tokens(self) -> None:
        first, second = responses("thinker", instructions="Think.", include=["message.output_text.logprobs"])
        for reply in (first, second):
            reasoning, answer = reply.output
            self.assertEqual((reasoning.content[0].text, reply.output_text, reply.status), ("Hm", "Yes", "completed"))
            self.assertEqual([it.token for it in answer.content[0].logprobs], ["Yes"])
        self.assertEqual(second.usage.input_tokens_details.cached_tokens, first.usage.input_tokens - 1)

    def test_a_call_and_its_result(self) -> None:
        tools = [{"type": "function", "strict": False, **ADD}]
        for reply in responses("caller", tools=tools):
            call = reply.output[-1]
            self.assertEqual((call.type, call.name, call.arguments), ("function_call", "add", '{"a":1}'))
            history = [
                *QUESTION,
                *reply.output,
                {"type": "function_call_output", "call_id": call.call_id, "output": "2"},
            ]
            self.assertEqual(next(responses("greeter", history, tools=tools)).output_text, "Hello, world")

    def test_schema(self) -> None:
        self.assertIsInstance(
            OPENAI.responses.parse(model="tiny", input="Q", text_format=Verdict).output_parsed, Verdict
        )
        with OPENAI.responses.stream(model="tiny", input="Q", text_format=Verdict) as stream:
            self.assertIsInstance(stream.get_final_response().output_parsed, Verdict)

    def test_picture_and_limit(self) -> None:
        part = {"type": "input_image", "image_url": f"data:image/png;base64,{png()}", "detail": "auto"}
        whole, streamed = responses("seeing", [{"role": "user", "content": [part]}], max_output_tokens=4)
        self.assertEqual(
            (streamed.output_text, streamed.incomplete_details.reason), (whole.output_text, "max_output_tokens")
        )

    def test_errors(self) -> None:
        with self.assertRaises(openai.BadRequestError) as refused:
            next(responses("greeter", "a" * 5000))
        self.assertEqual(refused.exception.code, "context-exceeded")


class Messages(unittest.TestCase):
    def test_text_stop_and_token_counts(self) -> None:
        counted = ANTHROPIC.messages.count_tokens(model="greeter", system="Hi.", messages=QUESTION).input_tokens
        for reply in messages("greeter", system="Hi.", stop_sequences=[" w"]):
            self.assertEqual(
                (reply.content[0].text, reply.stop_reason, reply.stop_sequence), ("Hello,", "stop_sequence", " w")
            )
            self.assertEqual(reply.usage.input_tokens + reply.usage.cache_read_input_tokens, counted)
        self.assertEqual(reply.usage.input_tokens, 1)

    def test_thinking(self) -> None:
        for reply in messages("thinker", max_tokens=2000, thinking={"type": "enabled", "budget_tokens": 1024}):
            self.assertEqual((reply.content[0].thinking, reply.content[1].text), ("Hm", "Yes"))

    def test_a_call_and_its_result(self) -> None:
        tools = [{"name": "add", "description": "Adds.", "input_schema": NUMBER}]
        for reply in messages("caller", tools=tools):
            call = reply.content[-1]
            self.assertEqual((reply.stop_reason, call.name, call.input), ("tool_use", "add", {"a": 1}))
            result = {"type": "tool_result", "tool_use_id": call.id, "content": "2"}
            history = [
                *QUESTION,
                {"role": "assistant", "content": reply.content},
                {"role": "user", "content": [result]},
            ]
            self.assertEqual(next(messages("greeter", history, tools=tools)).content[0].text, "Hello, world")

    def test_schema(self) -> None:
        given: Any = {"model": "tiny", "messages": QUESTION, "max_tokens": 200, "output_format": Verdict}
        self.assertIsInstance(ANTHROPIC.messages.parse(**given).parsed_output, Verdict)
        with ANTHROPIC.messages.stream(**given) as stream:
            self.assertIsInstance(stream.get_final_message().parsed_output, Verdict)

    def test_picture_and_limit(self) -> None:
        part = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png()}}
        whole, streamed = messages("seeing", [{"role": "user", "content": [part]}], max_tokens=4)
        self.assertEqual((streamed.content[0].text, streamed.stop_reason), (whole.content[0].text, "max_tokens"))

    def test_errors(self) -> None:
        with self.assertRaises(anthropic.NotFoundError) as missing:
            next(messages("absent"))
        self.assertEqual(missing.exception.body["error"]["type"], "not_found_error")


if __name__ == "__main__":
    unittest.main()
