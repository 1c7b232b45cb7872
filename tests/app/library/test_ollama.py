import pytest
from support.hub import add_to_ollama
from support.tiny import write_tiny
from support.vocabularies import tool, user

import mlx_run
from mlx_run.app.library.installed import installed
from mlx_run.app.library.resolve import resolve

GO = "{{ if .System }}[{{ .System }}]{{ end }}Q:{{ .Prompt }}A:{{ .Response }};"
EXAMPLES = [user("Who?"), {"role": "assistant", "content": "Me."}]


@pytest.fixture
def add(machine, tmp_path_factory):
    weights = write_tiny(tmp_path_factory.mktemp("tiny"), format="gguf").read_bytes()

    def call(name="m", **layers):
        add_to_ollama(machine, f"library/{name}/latest", weights, **layers)
        return name

    return call


def without_template():
    return write_tiny("bare", format="gguf").read_bytes().replace(b"chat_template", b"chat_TEMPLATE")


def prompt(name, *messages, **options):
    tokenizer = mlx_run.load_tokenizer(name)
    return tokenizer.decode(tokenizer.encode_chat(list(messages), **options))


def test_the_template_system_and_messages_layers_count(add):
    name = add(template=GO, system='Be "{{ brief }}"\n', messages=EXAMPLES)
    assert prompt(name, user("Hi")) == '[Be "{{ brief }}"\n]Q:Who?A:Me.;Q:HiA:'
    assert prompt(name, {"role": "system", "content": "Mine"}, user("Hi")) == "[Mine]Q:Who?A:Me.;Q:HiA:"


@pytest.mark.parametrize("layers", [{}, {"template": "{{ .Prompt }}"}, {"config": {"renderer": "unheard-of"}}])
def test_the_files_own_template_serves_where_ollama_has_no_other(add, layers):
    assert prompt(add(system="Hm", **layers), user("Hi")).startswith("<|im_start|>system\nHm<|im_end|>")


def test_parameters_become_the_defaults(add):
    params = {"stop": ["\nQ:"], "top_k": 7, "presence_penalty": 1.5, "num_predict": 3, "num_ctx": 40, "num_gpu": 9}
    model = mlx_run.load(add(params=params))
    defaults = model.defaults
    assert (defaults.stop, defaults.top_k, defaults.presence_penalty, defaults.temperature) == (["\nQ:"], 7, 1.5, 0.8)
    assert defaults.repetition_window == 64
    assert len(model.generate("a", ignore_eos=True).tokens) == 3
    assert (model.context_length, mlx_run.load("m", context=64).context_length) == (40, 64)
    assert mlx_run.load(add(params={"num_predict": -2, "seed": -1, "num_ctx": 10**9})).defaults.max_tokens is None


def test_two_models_on_the_same_weights_are_not_the_same(add):
    assert resolve(add("one", system="1")) != resolve(add("two", system="2"))


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"adapter": b"GGUF"}, "LoRA adapter"),
        ({"params": {"mirostat": 2}}, "mirostat"),
        ({"params": {"top_p": 7}}, "top_p"),
        ({"template": '{{ template "x" . }}'}, "`template`"),
        ({"params": "{"}, "damaged"),
        ({"messages": [7]}, "damaged"),
        ({"system": "x" * 2**21}, "over 1 MiB"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(add, layers, cause):
    with pytest.raises(mlx_run.Error, match=cause):
        mlx_run.load(add(**layers))
    assert cause in installed()[0].problem


CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": {"a": "x", "n": [1]}}}
ROUND_TRIP = [
    user("Q"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "R"},
]
QWEN_CALL = "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n<parameter=n>\n[1]\n</parameter>\n</function>\n"
QWEN_RESULT = "</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\nR\n</tool_response>"


@pytest.mark.parametrize(
    ("renderer", "ending"),
    [
        ("qwen3.5", f"<think>\n\n</think>\n\n{QWEN_CALL}{QWEN_RESULT}<|im_end|>\n<|im_start|>assistant\n<think>\n"),
        ("qwen3-coder", f"assistant\n{QWEN_CALL}{QWEN_RESULT}\n<|im_end|>\n<|im_start|>assistant\n"),
        (
            "gemma4",
            '<|turn>user\nQ<turn|>\n<|turn>model\n<|tool_call>call:f{a:<|"|>x<|"|>,n:[1]}<tool_call|>'
            '<|tool_response>response:f{value:<|"|>R<|"|>}<tool_response|>',
        ),
        (
            "glm-4.7",
            "<|user|>Q<|assistant|></think><tool_call>f<arg_key>a</arg_key><arg_value>x</arg_value><arg_key>n</arg_key>"
            "<arg_value>[1]</arg_value></tool_call><|observation|><tool_response>R</tool_response><|assistant|><think>",
        ),
        (
            "lfm2",
            "<|tool_call_start|>[f(a='x', n=[1])]<|tool_call_end|><|im_end|>\n<|im_start|>tool\nR<|im_end|>\n"
            "<|im_start|>assistant\n",
        ),
    ],
)
def test_a_built_in_renderer_gets_its_familys_format(machine, renderer, ending):
    add_to_ollama(machine, "library/m/latest", without_template(), config={"renderer": renderer})
    text = prompt("m", *ROUND_TRIP, tools=[tool("f", a={"type": "string", "description": "Its A."})])
    assert text.endswith(ending)
    assert "Its A." in text


def test_a_model_chats_if_any_layer_gives_it_a_template(machine):
    add_to_ollama(machine, "library/base/latest", without_template(), template="{{ .Prompt }}")
    add_to_ollama(machine, "library/tuned/latest", without_template(), template=GO)
    assert [model.chats for model in installed()] == [False, True]


def test_a_chat_model_never_runs_untemplated(machine):
    add_to_ollama(
        machine, "library/m/latest", without_template(), config={"renderer": "unheard-of"}, template="{{ .Prompt }}"
    )
    with pytest.raises(mlx_run.Error, match="unheard-of"):
        mlx_run.load("m")
