import pytest
from support.vocabularies import CHATML, PHI, byte_level_keys, from_gguf, sentencepiece_keys


@pytest.fixture(scope="session")
def chatml(tmp_path_factory):
    return from_gguf(tmp_path_factory.mktemp("chatml"), byte_level_keys(), template=CHATML, eos_token_id="<|im_end|>")


@pytest.fixture(scope="session")
def phi(tmp_path_factory):
    settings = {"architecture": "phi3", "template": PHI, "eos_token_id": "<|endoftext|>", "add_bos_token": False}
    return from_gguf(tmp_path_factory.mktemp("phi"), sentencepiece_keys(), **settings)


@pytest.fixture(scope="session", params=["chatml", "phi"])
def tokenizer(request):
    return request.getfixturevalue(request.param)
