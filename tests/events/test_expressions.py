import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from references import generators

from voxmill.errors import UserError
from voxmill.events.expressions import compute, require_columns

AS_IN_PANDAS = [
    "abs(kind) == 14 and is_cc == 2 or abs(kind) == 13",
    "not 1 < energy <= 5",
    "(energy > 2) & ~(kind < 0) | (is_cc == 3)",
    "kind in [12, -14] and name != 'mu'",
    "kind not in [13]",
    "log10(energy) * -2 + energy ** 2 / 3 - `odd name` % 4",
    "arctan2(energy, kind) + kind // 5",
]


@given(generators)
def test_expressions_agree_with_pandas(rng):
    columns = {
        "kind": rng.choice([-14, -13, 12, 13, 14], 30),
        "is_cc": rng.choice([2.0, 3.0], 30),
        "energy": rng.uniform(0.1, 9, 30),
        "name": rng.choice(["mu", "e"], 30),
        "odd name": rng.integers(0, 99, 30),
    }
    for text in AS_IN_PANDAS:
        np.testing.assert_allclose(compute(text, columns), pd.DataFrame(columns).eval(text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("small * small + small", [40200, 2]),
        ("small - 201", [-1, -200]),
        ("small < 300", [True, True]),
        ("id % 5", [(2**62 + 1) % 5, (2**62 + 2) % 5]),
        ("narrow in [0.1, -0.3]", [True, True]),
        ("10 if small > 1 else small", [10, 1]),
        ("flag == true and max(small, 7) > 7", [True, False]),
        ("small >\n  1  # bright ones", [True, False]),
        ("small * 0 + 9 ** 9 ** 9", [np.inf, np.inf]),
    ],
)
def test_the_width_of_a_column_does_not_change_a_value(text, expected):
    columns = {
        "small": np.array([200, 1], np.uint8),
        "id": 2**62 + np.array([1, 2]),
        "narrow": np.array([0.1, -0.3], np.float32),
        "flag": np.array([1, 0], np.int8),
    }
    assert compute(text, columns).tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').getpid() + energy", "calls a function that is not one of"),
        ("open('file', 'w') and energy", "calls a function that is not one of"),
        ("energy.__class__", "do not allow"),
        ("energy[0]", "do not allow"),
        ("[value for value in energy]", "do not allow"),
        ("f'{energy}'", "do not allow"),
        ("(lambda: energy)", "do not allow"),
        ("sqrt(energy, energy)", "gives sqrt 2 arguments"),
        ("sqrt(energy, out=energy)", "do not allow"),
        ("energy = 5", "Write == to compare"),
        ("energy > 1 && energy < 2", "Write `and` and `or`"),
        ("energy == muon", "write 'muon' in quotes"),
        ("energy ^ 2", "do not allow"),
        ("energy == 0 & energy == 1", "Write `and` or `or`"),
        ("energy in 5", "not followed by a list"),
        ("0 > 1", "backticks"),
        ("enrgy > 1", 'no column "enrgy". Did you mean'),
        ("energy" + " + 1" * 1000, "the limit is 2,000"),
        ("(" * 500 + "energy" + ")" * 500, "no expression"),
        ("energy == '5'", "compares text with a number"),
        ("energy * 'a'", "calculates with text"),
        ("energy and energy > 1", "other than true and false"),
        ("energy + 1" + "0" * 400, "cannot be worked out"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_expression_of_columns_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        require_columns(text, ["energy"], "y")
        compute(text, {"energy": np.array([5.0])})
