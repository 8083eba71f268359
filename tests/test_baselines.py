from types import SimpleNamespace

import pytest

from vlm_culture.measuring.baselines import get_declared_baselines, select_baselines


@pytest.mark.parametrize(
    ("declared", "default_to_first", "expected"),
    [
        ({}, True, {}),
        ({"a": None, "b": None, "c": None}, True, {"b": "a", "c": "a"}),
        ({"a": "b", "b": None, "c": None}, True, {"a": "b"}),
        ({"a": None, "b": "b"}, True, {"b": "a"}),
        ({"a": None, "b": "absent"}, False, {}),
    ],
)
def test_select_baselines(declared, default_to_first, expected):
    assert select_baselines(declared, default_to_first=default_to_first) == expected


def test_declared_baseline_label_is_mapped_to_model_name():
    base = SimpleNamespace(name="base", entry=SimpleNamespace(label="runs/base", baseline=None))
    tuned = SimpleNamespace(name="tuned", entry=SimpleNamespace(label="tuned", baseline="runs/base"))
    assert get_declared_baselines([base, tuned]) == {"base": None, "tuned": "base"}
