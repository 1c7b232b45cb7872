import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_run import Error
from mlx_run.app.system.plaintext import MAX_TEXT_BYTES, read_text


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_line_ends_and_a_byte_order_mark_change_nothing(text, line_end, encoding):
    text += "\nend\n"
    assert read_text(io.BytesIO(text.replace("\n", line_end).encode(encoding)), "It") == text


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [("utf-16", "is UTF-16"), ("utf-32", "is UTF-32"), ("utf-16-be", "UTF-16"), ("cp1252", "0xE9 in line 2.*Latin-1")],
)
def test_other_encodings_are_refused_by_name(encoding, expected):
    with pytest.raises(Error, match=expected):
        read_text(io.BytesIO("Un\ncafé noir".encode(encoding)), "It")


def test_reading_stops_at_the_limit():
    assert len(read_text(io.BytesIO(b"a" * MAX_TEXT_BYTES), "It")) == MAX_TEXT_BYTES
    source = io.BytesIO(b"a" * (MAX_TEXT_BYTES + 100))
    with pytest.raises(Error, match="limit of 16 MiB"):
        read_text(source, "It")
    assert source.tell() == MAX_TEXT_BYTES + 1


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is an image"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "is an image"),
        (b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n1 0 obj", "is a PDF"),
        (b"PK\3\4\x14\0", "is an archive or an office document"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "is not text"),
    ],
)
def test_what_is_not_text_is_not_sent_to_iconv(data, expected):
    with pytest.raises(Error, match=expected) as refusal:
        read_text(io.BytesIO(data), "It")
    assert "iconv" not in str(refusal.value)
