import pytest

from mlx_run.app.exchange.options import read_options
from mlx_run.errors import InputError


def test_options_are_read_as_other_programs_spell_them():
    given = {"n_predict": -1, "seed": -1, "temp": 1, "temperature": 0, "repeat_penalty": 2, "stop": "a", "top_k": None}
    assert read_options(given | {"logit_bias": {"7": -1}, "model": "x"}) == {
        "temperature": 0,
        "repetition_penalty": 2,
        "logit_bias": {7: -1},
        "stop": ["a"],
    }


@pytest.mark.parametrize("given", [{"repeat_penalty": 0}, {"logit_bias": {"the": 1}}, {"seed": 1.5}, {"top_k": True}])
def test_a_bad_option_is_named_as_it_was_spelt(given):
    with pytest.raises(InputError, match=f"^{min(given)} must be"):
        read_options(given)
