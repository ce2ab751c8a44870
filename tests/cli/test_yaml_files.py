import pytest

import rescind
from rescind_controlplane.cli.commands.policy import read_policy


@pytest.mark.parametrize(
    "name", ["charge\xa0", "\xa0charge", "charge\u200b", "\u201ccharge\u201d", "[a, b\xa0]", "a\xa0# why"]
)
def test_a_rule_that_pasting_would_keep_from_ever_applying_is_refused(tmp_path, name):
    (file := tmp_path / "policy.yaml").write_text(f"rules:\n- effect: {name}\n  then: deny\n", "utf-8")
    with pytest.raises(rescind.Invalid, match=r"line 2: .* has U\+"):
        read_policy(str(file))


def test_prose_and_escapes_may_have_such_characters(tmp_path):
    source = 'rules: # a\xa0b\n- effect: "a\\xa0"\n  then: deny\n  reason: >\n    \u201cno\u201d\xa0more\n'
    (file := tmp_path / "policy.yaml").write_text(source, "utf-8")
    assert read_policy(str(file)) == source
