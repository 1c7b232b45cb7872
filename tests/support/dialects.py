"""Chat templates of our own, one for each way of writing calls, and tokenizers that have them."""

import re
from functools import cache

from support.vocabularies import byte_level_keys, user

from mlx_run.app.exchange.chat_options import ChatOptions
from mlx_run.app.exchange.options import Options
from mlx_run.app.exchange.reply import Piece
from mlx_run.app.text.files.from_gguf import tokenizer_from_gguf
from mlx_run.app.text.replies.reading import reply_reader

_ITEMS = "{% for k, v in f.arguments | items %}"
_BARE = "{{ v if v is string else v | tojson }}"
_MARKED = (
    "{% macro value(v) %}{% if v is string %}<|q|>{{ v }}<|q|>"
    "{% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort(true) %}"
    "{{ k }}:{{ value(x) }}{{ ',' * (not loop.last) }}"
    "{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' * (not loop.last) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _each(call, opening="", separator="", closing=""):
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% if not loop.last %}" + separator
    return "{% if m.tool_calls %}" + opening + loop + "{% endif %}{% endfor %}" + closing + "{% endif %}"


CALLS = {
    "tagged json": _each(
        '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
    ),
    "json list": _each(
        '{"id": "{{ c.id }}", "tool": "{{ f.name }}", "input": {{ f.arguments | tojson }}}', "[USE][", ", ", "]"
    ),
    "keyed json": _each('{"{{ f.name }}": {{ f.arguments | tojson }}}', "<|use|>[", ", ", "]<|used|>"),
    "bare json": _each('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', separator="; "),
    "name and json": _each(
        "<|use|>{{ f.name }}:{{ loop.index0 }}<|with|>{{ f.arguments | tojson }}", "<|tools|>", "", "<|used|>"
    ),
    "keywords": _each(
        "{{ f.name }}("
        + _ITEMS
        + "{{ k }}={{ v | tojson if v is string else v }}{{ ', ' * (not loop.last) }}{% endfor %})",
        "<|use|>[",
        ", ",
        "]<|used|>",
    ),
    "marked strings": _each("<|use|>call:{{ f.name }}{{ value(f.arguments) }}<|used|>"),
    "key tags": _each(
        "<tool_call>{{ f.name }}" + _ITEMS + "<k>{{ k }}</k><v>" + _BARE + "</v>{% endfor %}</tool_call>"
    ),
    "line tags": _each(
        "<tool_call>\n<function={{ f.name }}>\n" + _ITEMS + "<parameter={{ k }}>\n" + _BARE + "\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>"
    ),
    "wrapped tags": _each(
        '<use name="{{ f.name }}">' + _ITEMS + '<arg name="{{ k }}">'
        "{% if v is string and '\\n' in v %}<![CDATA[{{ v }}]]>{% else %}"
        + _BARE
        + "{% endif %}</arg>{% endfor %}</use>"
    ),
    "typed tags": _each(
        '<use name="{{ f.name }}">' + _ITEMS + '<arg name="{{ k }}" text="{{ v is string }}">' + _BARE + "</arg>"
        "{% endfor %}</use>",
        "<calls>",
        "\n",
        "</calls>",
    ),
}
HARMONY = (
    "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant{# <|constrain|> <|call|> #}"
)


def template(calls="tagged json", reasoning=("<think>", "</think>"), prompt=""):
    start, end = reasoning
    return (
        _MARKED + "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}" + start + "{{ m.reasoning_content }}" + end + "{% endif %}"
        "{{ m.content }}" + CALLS.get(calls, calls) + "<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + prompt + "{% endif %}"
    )


@cache
def speaking(source, controls=True):
    """Markers such as <|use|> and [USE] are control tokens, or else plain text."""
    markers = re.findall(r"<\|/?\w+\|>|\[/?[A-Z_]+]", source) if controls else []
    keys = byte_level_keys(dict.fromkeys(["<|im_start|>", "<|im_end|>", *markers], 3))
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return tokenizer_from_gguf(metadata | {"tokenizer.chat_template": source})


def reader(tokenizer, messages=None, **keywords):
    """The parser and the constraint that a model would get for this request."""
    chat, options = ChatOptions.split(keywords)
    messages = messages or [user("Hi")]
    prompt = tokenizer.encode_chat(messages, **chat)
    return reply_reader(tokenizer, prompt, Options().merged(**options), tokenizer.size, ChatOptions(**chat), messages)


def run(parser, ids, whole=True):
    return Piece.joined([*map(parser.feed, ids), parser.finish(whole=whole)])


def bytewise(tokenizer, ids):
    singles = _single_bytes(tokenizer)
    split = ([id] if id in tokenizer.control_ids else map(singles.get, tokenizer.token_bytes(id)) for id in ids)
    return [token for each in split for token in each]


@cache
def _single_bytes(tokenizer):
    return {data[0]: token for token in range(tokenizer.size) if len(data := tokenizer.token_bytes(token)) == 1}
