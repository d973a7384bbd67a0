from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eusr_tf.errors import EusrError
from eusr_tf.specs import Spec, parse_spec, split_top_level

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=8)
LITERALS = st.recursive(SCALARS, lambda item: st.lists(item) | st.tuples(item, item), max_leaves=4)
SPECS = st.builds(
    Spec,
    st.sampled_from(["patch", "my_nets.Swin"]),
    st.dictionaries(st.sampled_from(["heads", "window", "mode"]), LITERALS),
)


def test_parse_spec_reads_keyword_literals():
    spec = parse_spec(" my_nets.Swin(window=(8, 4), mode='a,b') ", "--model")
    assert spec == ("my_nets.Swin", {"window": (8, 4), "mode": "a,b"})
    assert str(spec) == "my_nets.Swin(mode='a,b', window=(8, 4))"


@given(st.lists(SPECS, min_size=1, max_size=3))
def test_a_list_of_specs_round_trips_through_text(specs):
    parts = split_top_level(",".join(map(str, specs)), ",")
    assert [parse_spec(part, "--losses") for part in parts] == specs


@pytest.mark.parametrize(
    "text",
    [
        "net(4)",
        "net(heads=four)",
        "net(heads=4",
        "net(heads=4)(window=8)",
        "net(heads=4, heads=8)",
        "net(**{'heads': 4})",
        "net(heads=open('evaluated', 'w'))",
    ],
)
def test_parse_spec_rejects_anything_but_keyword_literals(text):
    with pytest.raises(EusrError, match="--model: cannot parse"):
        parse_spec(text, "--model")
    assert not Path("evaluated").exists()
