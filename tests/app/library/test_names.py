import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_run.app.library.catalog import CATALOG
from mlx_run.app.library.reference import HubReference, parse_reference
from mlx_run.app.library.variants import find_variants, matching, name_of


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a/b", HubReference("a/b")),
        ("a/b/", HubReference("a/b")),
        ("a/b:q4_k_m", HubReference("a/b", tag="q4_k_m")),
        ("a/b:latest", HubReference("a/b")),
        ("a/b/sub/x y.gguf", HubReference("a/b", path="sub/x y.gguf")),
        ("hf.co/a/b:Q8_0", HubReference("a/b", tag="Q8_0")),
        ("hf://a/b/x.gguf", HubReference("a/b", path="x.gguf")),
        ("https://huggingface.co/a/b#usage", HubReference("a/b")),
        ("https://huggingface.co/a/b/tree/main", HubReference("a/b")),
        ("https://huggingface.co/a/b/tree/v1/Q8_0", HubReference("a/b", path="Q8_0", revision="v1")),
        ("huggingface.co/a/b/blob/main/x%20y.gguf", HubReference("a/b", path="x y.gguf")),
        ("https://huggingface.co/a/b/resolve/main/x.gguf?download=true", HubReference("a/b", path="x.gguf")),
        ("https://huggingface.co/a/b?show_file_info=x.gguf", HubReference("a/b", path="x.gguf")),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F7", HubReference("a/b", revision="refs/pr/7")),
        *((text, None) for text in ("", "a", "/a/b", "./a/b", "../a", "~/a", "a/b/../c", "a b/c", "https://x.org/a/b")),
    ],
)
def test_references(text, expected):
    assert parse_reference(text) == expected


@given(st.lists(st.sampled_from(["a", "/", "..", ".", "%2F", "%2e", "tree/", "?show_file_info=", "\0"])).map("".join))
def test_a_reference_never_leads_out_of_its_repository(tail):
    if reference := parse_reference(f"hf.co/o/r/{tail}"):
        for part in filter(None, (reference.path, reference.revision)):
            assert not part.startswith("/")
            assert ".." not in part.split("/")


FILES = [
    "README.md",
    "config.json",
    "mmproj-F16.gguf",
    "imatrix_unsloth.gguf",
    "M-4B-Q4_K.gguf",
    "M-4B-Q4_K_M.gguf",
    "M-4B-IQ4_XS.gguf",
    "M-4B-UD-Q4_K_XL.gguf",
    "M-4B.f16.GGUF",
    "M-4B-special.gguf",
    "BF16/M-4B-BF16-00001-of-00002.gguf",
    "BF16/M-4B-BF16-00002-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("", "M-4B-Q4_K_M.gguf"),
        (":q4_k_m", "M-4B-Q4_K_M.gguf"),
        (":Q4_K", "M-4B-Q4_K.gguf"),
        (":Q4_K_XL", "M-4B-UD-Q4_K_XL.gguf"),
        (":F16", "M-4B.f16.GGUF"),
        (":special", "M-4B-special.gguf"),
        (":bf16", FILES[-2]),
        ("/BF16", FILES[-2]),
        ("/" + FILES[-1], FILES[-2]),
        ("/m-4b-iq4_xs.GGUF", "M-4B-IQ4_XS.gguf"),
        (":Q4_XS", None),
        ("/mmproj-F16.gguf", None),
    ],
)
def test_choosing_among_quantisations(ending, expected):
    chosen = matching(find_variants(FILES), parse_reference("o/r" + ending))
    assert [variant.path for variant in chosen] == ([expected] if expected else [])


@given(
    st.sets(
        st.builds(
            "{}{}{}.gguf".format,
            st.sampled_from(["", "x/"]),
            st.sampled_from(["a-", "b."]),
            st.sampled_from(["Q4_K", "Q4_K_M", "UD-Q4_K_M", "f16", "BF16", "plain", "Q8_0-00002-of-00003"]),
        )
    )
)
def test_each_name_leads_back_to_its_own_file(files):
    variants = find_variants(files)
    assert len(variants) == len(files)
    for variant in variants:
        assert matching(variants, parse_reference(name_of("o/r", variant, variants))) == [variant]


def test_every_short_name_is_a_hub_reference():
    assert {"phi3", "phi3.5-moe", "phi3-small", "starcoder", "glm-4.7-flash", "qwen3"} <= {m.name for m in CATALOG}
    for model in CATALOG:
        assert str(parse_reference(model.ref)) == model.ref
        assert model.needed_bytes > model.download_bytes


def test_the_docs_list_every_short_name():
    page = (Path(__file__).parents[3] / "docs/models.md").read_text(encoding="utf-8")
    documented = dict(re.findall(r"^\| `([\w.-]+)` \| [^|]+ \| `([^`:]+)`[^|`]*\|$", page, re.MULTILINE))
    assert documented == {model.name: parse_reference(model.ref).repo for model in CATALOG}
