"""The dialects that no rendering shows: the template only asks for them, or the model varies them."""

from mlx_run.app.text.dialects.dialect import GAP, THINK, Body, CallForm, Dialect, Reasoning, Tags


def _json_list(opening: str, closing: str = "") -> CallForm:
    return CallForm(Body.ENVELOPE, opening + "[", "]" + closing, ", ")


HERMES = CallForm(Body.ENVELOPE, "<tool_call>\n", "\n</tool_call>", "\n</tool_call>\n<tool_call>\n")
PLAIN = Dialect((HERMES,))

# Models fall back on these whatever their template says, so they are always read.
COMMON_FORMS = (
    HERMES,
    CallForm(
        Body.TAGS,
        "<tool_call>",
        "</tool_call>",
        tags=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_key><arg_value>", "</arg_value>"),
    ),
    CallForm(
        Body.TAGS,
        "<tool_call>\n<function=",
        "\n</function>\n</tool_call>",
        after_name=">",
        tags=Tags("\n<parameter=", ">\n", ">\n", "\n</parameter>"),
    ),
    CallForm(Body.OBJECT, "<tool_call>\n<function=", "</function>\n</tool_call>", after_name=">"),
)

# Read too, by the mark that opens a model's own form: what its relatives write, or its maker also documents.
RELATED_FORMS = {
    "": (CallForm(Body.ENVELOPE, "<|python_tag|>"), CallForm(Body.KEYWORDS, "[", "]", ", ", quote="'")),
    "<tool_call>": (CallForm(Body.ENVELOPE, "<tool_call>{", "}</tool_call>"),),
    "[TOOL_CALLS]": (
        _json_list("[TOOL_CALLS]"),
        *(CallForm(Body.OBJECT, "[TOOL_CALLS]", "", "[TOOL_CALLS]", after) for after in (f"{GAP}[ARGS]", "")),
    ),
    "<|tool_call_start|>": (
        _json_list("<|tool_call_start|>", "<|tool_call_end|>"),
        CallForm(Body.KEYWORDS, "<|tool_call_start|>", "<|tool_call_end|>", ", ", quote="'"),
    ),
}

_LFM = (CallForm(Body.KEYWORDS, "<|tool_call_start|>[", "]<|tool_call_end|>", ", ", quote="'"),)
_PHI = (_json_list("<|tool_call|>", "<|/tool_call|>"), _json_list("functools"))
_GRANITE = (_json_list("<|tool_call|>"), _json_list("<tool_call>"))

# By a text that the template or the vocabulary holds. The first that matches counts.
FORMS = {
    "<|tool_call_start|>": _LFM,
    "List of tools: ": _LFM,
    "<|/tool|>": _PHI,
    "<|tool_call|>": _GRANITE,
}

# Likewise, each with the markers round the answer that follows.
REASONINGS = {
    "<response></response>": (THINK, ("<response>", "</response>")),
    "</think>": (THINK, ()),
    "<think>": (THINK, ()),
    "[/THINK]": (Reasoning("[THINK]", "[/THINK]"), ()),
    "<|inner_suffix|>": (Reasoning("<|inner_prefix|>", "<|inner_suffix|>"), ()),
    "<|END_THINKING|>": (Reasoning("<|START_THINKING|>", "<|END_THINKING|>"), ()),
    "◁/think▷": (Reasoning("◁think▷", "◁/think▷"), ()),
    "Here is my thought process:": (Reasoning("Here is my thought process:", "\n\nHere is my response:"), ()),
    "[BEGIN FINAL RESPONSE]": (
        Reasoning("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n"),
        ("[END FINAL RESPONSE]",),
    ),
}

# A reply is several messages, each with a header. A call's names the function before or after the channel.
HARMONY_SIGN = "<|channel|>final"
HARMONY = Dialect(
    forms=tuple(
        CallForm(Body.OBJECT, f"{channel} to=functions.", after_name=f"<|channel|> <|constrain|>{GAP}<|message|>")
        for channel in ("", "<|channel|>commentary", "<|channel|>analysis")
    ),
    reasoning=Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    reasons=True,
    opens_reasoning=True,
    answer_start="<|channel|>final<|message|>",
    framing=(
        "<|channel|>final<|message|>",
        f"<|channel|>final <|constrain|>{GAP}<|message|>",
        "<|channel|>final json<|message|>",
        "<|channel|>commentary<|message|>",
        "<|end|><|start|>assistant",
    ),
)
