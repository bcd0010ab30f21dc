"""Writes the prompts that transformers renders for conversations with tools, and the replies that hold calls.

    tool_templates.py own OUT            for the templates in tool_templates/
    tool_templates.py published DIR OUT  for llama.cpp's models/templates
    tool_templates.py built-in DIR OUT   for sconce's built-in formats, from the same folder

The engine's unit tests read these files. Needs: transformers, jinja2.
"""

import json
import re
import sys
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import PreTrainedTokenizerFast

Json = dict[str, Any]

HERE = Path(__file__).resolve().parent
TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_file=str(HERE / "cases/tokenizer.json"), bos_token="<s>", eos_token="</s>"
)

# The templates of families that sconce does not run.
SKIPPED = re.compile(
    "Apertus|ByteDance|Cohere|IFM|Kimi-K3|MiniMax-M[13]|Spark|StepFun|DeepSeek-V4|muse|poolside|tencent|thinkingm"
)
# These write neither the tools nor the calls that transformers gives them.
WITHOUT_TOOLS = re.compile("HuggingFaceTB|R1-Distill-Llama")

# What the caller of transformers has to do for a template, beside passing `tools` and `tool_calls`.
QUIRKS = {
    "xml-tools": "xml_tools as_hermes user_results",
    "system-key": "system_key as_phi",
    "strict": "text_arguments one_call no_text needs_reply",
    "SmolLM3": "as_hermes",
    "granite-3": "as_granite",
    "LFM2-8B|LFM2.5-Instruct": "as_lfm",
    "LFM2.5-8B|LFM2.5-VL": "no_escapes",
    "Kimi-K2-": "as_kimi kimi_ids own_numbers",
    "moonshotai": "kimi_ids own_numbers",
    "DeepSeek-V3.1": "deepseek",
    "R1-Distill-Qwen": "deepseek_r1",
    "llama-cpp-deepseek": "no_text",
    "firefunction": "functions",
    "functionary-medium-v3.2": "text_arguments",
    "GigaChat|meta-llama": "one_call",
    "gpt-oss|llm-jp": "one_call no_text",
    "gemma-4": "no_text",
    "Mistral-Nemo|Mistral-Small|Ministral": "needs_reply",
}

# The published template, the config and Ollama's renderer that lead to each built-in format, and tokens that its
# vocabulary has although the template does not write them.
BUILT_IN: list[tuple[str, Json, str, list[str]]] = [
    ("Qwen-Qwen3-0.6B", {"model_type": "qwen3"}, "", []),
    ("Qwen3-Coder", {"model_type": "qwen3_moe", "max_position_embeddings": 1 << 18}, "qwen3-coder", []),
    ("Qwen3.5-4B", {"model_type": "qwen3_5"}, "", []),
    ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", {"model_type": "nemotron_h"}, "", []),
    ("ibm-granite-granite-4.0", {}, "", []),
    ("GLM-4.6", {"model_type": "glm4_moe"}, "", []),
    ("GLM-4.7-Flash", {}, "", []),
    ("google-gemma-4-31B-it", {"hidden_size_per_layer_input": 0}, "", []),
    ("openai-gpt-oss-120b", {}, "", []),
    ("MiniMax-M2", {}, "", []),
    ("LFM2.5-Instruct", {"model_type": "lfm2"}, "", []),
    ("meta-llama-Llama-3.1-8B-Instruct", {}, "", []),
    ("mistralai-Ministral-3-14B-Reasoning-2512", {}, "", []),
    ("Mistral-Small-3.2-24B-Instruct-2506", {}, "", []),
    ("Kimi-K2-Instruct", {}, "", ["<|im_middle|>"]),
]

MARKER = re.compile(
    r"<\|[^\s<>{}']+>|<[a-z_]+\|>|<｜[^｜]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|\]~!?b[\[\]]|\[e~\["  # noqa: RUF001
    r"|</?(?:think|tool_calls?|tool_response|arg_key|arg_value|minimax:tool_call)>"
)
REPLY_END = re.compile(
    r"(<\|(im_end|eot_id|eom_id|end_of_text|end|call|calls|role_end|message_sep)\|>|<\|tool_response>|</s>|\[e~\["
    r"|<｜end▁of▁sentence｜>|<｜Assistant｜>|<SPECIAL_12>|<sep>|<\|start_header_id\|>assistant<\|end_header_id\|>|\s)+$"  # noqa: RUF001
)


def typed(kind: str, **more: Any) -> Json:
    return {"type": kind, "description": f"The {kind}.", **more}


SEARCH = {
    "name": "search",
    "description": "Finds files.",
    "parameters": {
        "type": "object",
        "properties": {
            "query": typed("string"),
            "limit": typed("integer", default=5),
            "order": typed("string", enum=["new", "old"]),
            "folders": typed("array", items={"type": "string"}),
        },
        "required": ["query"],
    },
}
WRITE = {
    "name": "files__write-2",
    "description": 'Writes "it" <b>é</b> 你好 🦀.\nIt\'s safe.',
    "parameters": {
        "type": "object",
        "properties": {
            "text": typed("string"),
            "number": typed("string"),
            "empty": typed("string"),
            "force": typed("boolean", default=False),
            "scale": typed("number", minimum=0.5),
            "extra": typed("object", properties={"deep": typed("array", items={"type": "object"})}),
        },
        "required": ["text"],
        "additionalProperties": False,
    },
}
TIME = {"name": "time", "description": "Tells the time.", "parameters": {"type": "object", "properties": {}}}
# A schema of the kind that the MCP SDKs derive from a function's signature.
DERIVED = {
    "name": "derived",
    "description": "",
    "parameters": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$defs": {"Point": {"type": "object", "properties": {"x": {"type": "number", "maximum": 1e300}}}},
        "type": "object",
        "title": "Arguments",
        "properties": {
            "at": {"$ref": "#/$defs/Point"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None, "title": "Note"},
            "size": {"type": ["integer", "null"], "exclusiveMinimum": 0},
            "list": {"type": "array"},
            "items": {"type": "array", "items": {"$ref": "#/$defs/Point"}, "default": []},
            "map": {"type": "object", "additionalProperties": {"type": "string"}},
            "level": {"type": "integer", "enum": [1, 2]},
            "any": {},
        },
    },
}
HARD_TEXT = ' if (a["b"] < 1) { it\'s }\n\t</b> & é 你好 🦀\n'
HARD: Json = {"text": HARD_TEXT + "C:\\new", "number": "7", "empty": "", "force": True, "scale": -2.5}
HARD["extra"] = {"deep": [{"a": None, "b": [1, "x y"]}, {}]}


def call(number: int, tool: Json, arguments: Json) -> Json:
    return {"id": f"callId00{number}", "name": tool["name"], "arguments": arguments}


def said(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def round_of(calls: list[Json], text: str = "", reasoning: str = "") -> list[Json]:
    results = [{**said("tool", f'Result "{it["id"][-1]}"\né'), "tool_call_id": it["id"]} for it in calls]
    return [{**said("assistant", text), "reasoning_content": reasoning, "tool_calls": calls}, *results]


SYSTEM, QUESTION, ANSWER = said("system", "Be brief."), said("user", "Find a."), said("assistant", "Here.")
FIND = call(1, SEARCH, {"query": "a b", "limit": 2, "folders": ["x", "y"]})
CLOCK = call(2, TIME, {})


def as_content(calls: list[Json], quirks: list[str]) -> str | None:
    """The calls as the model's card has them, for a template that drops `tool_calls`."""
    objects = [json.dumps({"name": it["name"], "arguments": it["arguments"]}, ensure_ascii=False) for it in calls]
    if "as_hermes" in quirks:
        return "\n".join(f"<tool_call>\n{it}\n</tool_call>" for it in objects)
    if "as_granite" in quirks or "as_phi" in quirks:
        return f"<|tool_call|>[{', '.join(objects)}]" + ("<|/tool_call|>" if "as_phi" in quirks else "")
    if "as_lfm" in quirks:
        listed = [[f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in it["arguments"].items()] for it in calls]
        written = [f"{it['name']}({', '.join(arguments)})" for it, arguments in zip(calls, listed, strict=True)]
        return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"
    if "as_kimi" in quirks:
        one = "<|tool_call_begin|>{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
        written = [one.format(it["id"], json.dumps(it["arguments"], ensure_ascii=False)) for it in calls]
        return f"<|tool_calls_section_begin|>{''.join(written)}<|tool_calls_section_end|>"
    return None


def with_calls(text: str, reasoning: str, calls: list[Json], quirks: list[str]) -> Json:
    if "no_text" in quirks:
        text, reasoning = "", "\n\n".join(filter(None, [reasoning, text]))
    message = said("assistant", text)
    if reasoning:
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if content := as_content(calls, quirks):
        return {**message, "content": text + ("\n" if text and "as_hermes" in quirks else "") + content}
    message["tool_calls"] = []
    for it in calls:
        arguments = json.dumps(it["arguments"], ensure_ascii=False) if "text_arguments" in quirks else it["arguments"]
        function = {"name": it["name"], "arguments": arguments}
        message["tool_calls"].append({"id": it["id"], "type": "function", "function": function})
    return message


def for_transformers(messages: list[Json], quirks: list[str]) -> list[Json]:
    results = {it["tool_call_id"]: it["content"] for it in messages if it["role"] == "tool"}
    converted: list[Json] = []
    earlier = 0
    for index, message in enumerate(messages):
        if (
            message["role"] == "user"
            and index > 0
            and messages[index - 1]["role"] == "tool"
            and "needs_reply" in quirks
        ):
            converted.append(said("assistant", " "))
        if message["role"] != "tool" and "tool_calls" not in message:
            converted.append(dict(message))
        calls = [{**it, "result": results.get(it["id"])} for it in message.get("tool_calls", [])]
        for number, it in enumerate(calls if "kimi_ids" in quirks else [], 0 if "own_numbers" in quirks else earlier):
            it["id"] = f"functions.{it['name']}:{number}"
        earlier += len(calls)
        text, reasoning = message["content"], message.get("reasoning_content", "")
        for group in [[it] for it in calls] if "one_call" in quirks or not calls else [calls]:
            converted.append(with_calls(text, reasoning, group, quirks))
            text = reasoning = ""
            answered = [it for it in group if it["result"] is not None]
            if "user_results" in quirks and answered:
                tagged = [f"<tool_response>\n{it['result']}\n</tool_response>" for it in answered]
                converted.append(said("user", "\n".join(tagged)))
            else:
                converted += [
                    {**said("tool", it["result"]), "tool_call_id": it["id"], "name": it["name"]} for it in answered
                ]
    return converted


def deepseek_prompt(tools: list[Json], is_r1: bool) -> str:
    """The system prompt in DeepSeek-V3.1's model card. R1 gets its own form of a call in it."""
    listed = "".join(
        f"\n### {it['name']}\nDescription: {it['description']}\n\n"
        f"Parameters: {json.dumps(it['parameters'], ensure_ascii=False)}\n"
        for it in tools
    )
    one = "function<sep>{}\n```json\n{}\n```" if is_r1 else "{}<sep>{}"
    one = one.format("tool_call_name", "tool_call_arguments")
    example = "<calls▁begin><call▁begin>" + one + "<call▁end>{{additional_tool_calls}}<calls▁end>"
    return (
        f"## Tools\nYou have access to the following tools:\n{listed}\n"
        "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
        + example.replace("<", "<｜tool▁").replace(">", "｜>")  # noqa: RUF001
        + "\n\nWhere:\n\n- `tool_call_name` must be an exact match to one of the available tools\n"
        "- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema\n"
        "- For multiple tool calls, chain them directly without separators or spaces"
    )


def render(template: str, quirks: list[str], messages: list[Json], tools: list[Json], **variables: Any) -> str:
    messages = for_transformers(messages, quirks)
    if {"system_key", "deepseek", "deepseek_r1"} & set(quirks):
        if messages[0]["role"] != "system":
            messages.insert(0, said("system", ""))
        if "system_key" in quirks:
            messages[0]["tools"] = json.dumps(tools, ensure_ascii=False)
        else:
            parts = [messages[0]["content"], deepseek_prompt(tools, "deepseek_r1" in quirks)]
            messages[0]["content"] = "\n\n".join(filter(None, parts))
    elif "xml_tools" in quirks:
        variables["xml_tools"] = tools
    elif "functions" in quirks:
        variables |= {"functions": json.dumps(tools, indent=2, ensure_ascii=False), "datetime": "Jun 15 2001"}
    else:
        variables["tools"] = [{"type": "function", "function": it} for it in tools]
    variables.setdefault("add_generation_prompt", True)
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(2001, 6, 15, 12)
        return str(TOKENIZER.apply_chat_template(messages, chat_template=template, tokenize=False, **variables))


def reply_with(template: str, quirks: list[str], calls: list[Json], tools: list[Json]) -> Json:
    """What the template writes for a reply with `calls`, after what that shares with the prompt."""
    prompt = render(template, quirks, [QUESTION], tools)
    whole = render(template, quirks, [QUESTION, round_of(calls)[0]], tools, add_generation_prompt=False)
    shared = next((at for at, pair in enumerate(zip(prompt, whole, strict=False)) if pair[0] != pair[1]), len(prompt))
    inside = [it.start() for it in MARKER.finditer(whole) if it.start() < shared < it.end()]
    shared = min([shared, *inside])
    shared -= whole[:shared].endswith("<")
    return {"prompt": whole[:shared][-40:], "reply": REPLY_END.sub("", whole[shared:]), "calls": calls}


def quirks_of(name: str) -> list[str]:
    return [quirk for names, quirks in QUIRKS.items() if re.search(names, name) for quirk in quirks.split()]


def tokens_of(template: str, quirks: list[str]) -> list[str]:
    return sorted({"<s>", "</s>", *MARKER.findall(template + (as_content([FIND], quirks) or ""))})


def for_jinja(path: Path) -> str:
    template = path.read_text()
    # llama.cpp's template for R1 gives `tojson` a generator, which transformers refuses.
    template = template.replace("map(attribute='function') | tojson", "map(attribute='function') | list | tojson")
    # In Functionary 3.1's, `safe` makes Jinja escape the text around it for HTML, which sconce does not copy.
    return re.sub(r"\| ?safe", "", template) if "functionary" in path.stem else template


def case(path: Path, is_brief: bool) -> Json:
    template, quirks, tools = for_jinja(path), quirks_of(path.stem), [SEARCH, WRITE, TIME]
    if WITHOUT_TOOLS.search(path.stem):
        return {"name": path.stem, "template": template, "tokens": [], "tools": [], "prompts": []}
    if path.stem == "tagged":
        tools[2] = {**TIME, "parameters": {"type": "object", "examples": [1e-7, 1.5e300, 100.0]}}
    # A template that puts a string between quotes without escapes leaves a backslash ambiguous.
    hard = call(3, WRITE, {**HARD, "text": HARD_TEXT.replace('"]', '" x]')} if "no_escapes" in quirks else HARD)
    long = [SYSTEM, QUESTION, *round_of([FIND], "", "Hm."), ANSWER, said("user", "Go on.")]
    long += [*round_of([CLOCK, hard], "First this.", "Then."), *round_of([call(4, TIME, {})])]
    conversations = [long, [QUESTION, *round_of([FIND]), said("user", "Stop.")]]
    if not is_brief:
        conversations += [[QUESTION], long[:2], long[:4], long[:6]]
    prompts = []
    for messages in conversations:
        for think in [None] if is_brief else [None, False, True]:
            switch = {} if think is None else {"enable_thinking": think, "thinking": think}
            prompts.append(
                {"messages": messages, "think": think, "prompt": render(template, quirks, messages, tools, **switch)}
            )
    groups = [[FIND], [hard], [CLOCK]] + ([] if "one_call" in quirks else [[CLOCK, hard, FIND]])
    replies = [reply_with(template, quirks, calls, tools) for calls in (groups[-2:] if is_brief else groups)]
    found = {"name": path.stem, "template": path.read_text(), "tokens": tokens_of(template, quirks), "tools": tools}
    return {**found, "prompts": prompts, "replies": replies}


def derived_case(path: Path) -> Json:
    try:
        prompt = render(for_jinja(path), quirks_of(path.stem), [QUESTION], [DERIVED])
    except RecursionError:
        prompt = None
    found = {"name": f"{path.stem}, with a derived schema", "tools": [DERIVED], "replies": []}
    return {**case(path, True), **found, "prompts": [{"messages": [QUESTION], "prompt": prompt}]}


def built_in_case(path: Path, config: Json, renderer: str, tokens: list[str]) -> Json:
    template, quirks = path.read_text(), quirks_of(path.stem)
    # Mistral Small's template moves the tools to the last question, where they would void the KV cache in each turn.
    earlier = [] if "Mistral-Small" in path.stem else [said("user", "Hi"), *round_of([call(4, TIME, {})]), ANSWER]
    messages = [
        SYSTEM,
        *earlier,
        QUESTION,
        *round_of([FIND, CLOCK], "", "" if re.search("istral|LFM|Kimi", path.stem) else "Hm."),
    ]
    if "Kimi" in path.stem:
        # This copy cannot name a result's call in transformers. Moonshot's own takes the id from the message.
        template = re.sub(r"'functions\.' \+ message\.get[^%]*", "message.tool_call_id -", template)
        template = template.replace("message.get('name') or ", "")
        quirks.remove("own_numbers")
    variables = {"tools_in_user_message": False, "date_string": "15 Jun 2001"}
    prompt = render(template, quirks, messages, [SEARCH, TIME], **variables)
    found = {"name": path.stem, "config": config, "renderer": renderer, "tokens": tokens_of(template, quirks) + tokens}
    return {**found, "tools": [SEARCH, TIME], "prompts": [{"messages": messages, "prompt": prompt}]}


def main() -> None:
    match sys.argv[1:]:
        case ["own", out]:
            cases = [case(path, True) for path in sorted(HERE.glob("tool_templates/*.jinja"))]
        case ["published", folder, out]:
            paths = [it for it in sorted(Path(folder).glob("*.jinja")) if "tool" in it.read_text()]
            paths = [path for path in paths if not SKIPPED.search(path.stem)]
            cases = [case(path, False) for path in paths]
            cases += [derived_case(path) for path in paths if not WITHOUT_TOOLS.search(path.stem)]
        case ["built-in", folder, out]:
            cases = [built_in_case(Path(folder, f"{row[0]}.jinja"), *row[1:]) for row in BUILT_IN]
        case _:
            sys.exit(__doc__)
    Path(out).write_text("[\n" + ",\n".join(json.dumps(it, ensure_ascii=False) for it in cases) + "\n]\n")


if __name__ == "__main__":
    main()
