import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_run.app.menubar.links import destination
from mlx_run.app.menubar.placement import PANEL_SIZE, Rect, place_panel

LAPTOP = Rect(0, 70, 1440, 806)


@pytest.mark.parametrize(
    ("icon", "screen", "expected"),
    [
        (Rect(1000, 876, 24, 24), LAPTOP, (802, 270, 420, 600)),
        (Rect(1400, 876, 24, 24), LAPTOP, (1014, 270, 420, 600)),
        (None, LAPTOP, (1014, 270, 420, 600)),
        (Rect(0, -24, 24, 24), LAPTOP, (1014, 270, 420, 600)),
        (Rect(-9000, 876, 24, 24), LAPTOP, (1014, 270, 420, 600)),
        (Rect(-500, 856, 24, 24), Rect(-1920, -200, 1920, 1056), (-698, 250, 420, 600)),
        (Rect(1000, 876, 24, 24), Rect(0, 0, 1440, 900), (802, 270, 420, 600)),
        (Rect(400, 500, 24, 24), Rect(0, 0, 800, 500), (202, 6, 420, 488)),
    ],
    ids=["centred", "edge", "no icon", "not laid out", "pushed off", "left screen", "hiding menu bar", "low screen"],
)
def test_the_panel_hangs_under_the_icon(icon, screen, expected):
    assert place_panel(icon, screen, PANEL_SIZE) == expected


positions, lengths = st.integers(-5000, 5000), st.integers(100, 4000)
rects = st.builds(Rect, positions, positions, lengths, lengths)


@given(st.none() | rects, rects, st.tuples(lengths, lengths))
def test_the_panel_is_always_on_the_screen(icon, screen, size):
    x, y, width, height = place_panel(icon, screen, size)
    assert screen.x <= x < x + width <= screen.x + screen.width
    assert screen.y <= y < y + height <= screen.y + screen.height


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("http://127.0.0.1:8642/#secret=abc", "panel"),
        ("http://127.0.0.1:8642/", "panel"),
        ("http://127.0.0.1:8642@a.invalid/", "browser"),
        ("HTTPS://a.invalid/page", "browser"),
        ("mailto:a@a.invalid", "browser"),
        ("file:///Applications/Calculator.app", "nowhere"),
        ("shortcuts://run-shortcut", "nowhere"),
    ],
)
def test_only_the_page_loads_in_the_panel(address, expected):
    assert destination(address, "http://127.0.0.1:8642/#secret=abc") == expected
