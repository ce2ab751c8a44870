"""Conditions on arguments of which a part is not stored."""

import pytest

from rescind_fence.policy.conditions import Condition, Undecidable

LARGE = {"$omitted": "too large", "bytes": 200_000, "sha256": "0", "preview": "x"}
FACTS = {"args": {"path": "/etc/a", "content": LARGE, "files": [{"name": "a", "text": LARGE}], "args": 1}}
FACTS |= {"target": "files"}


@pytest.mark.parametrize(
    "source",
    [
        "// don't allow big files\nsize(args.content) > 1000 && args.path != 'ok'",
        '// a " too\nsize(args.content) > 1000 && args.path != "ok"',
        r"r'\\' != '' && size(args.content) > 1000 && args.path != 'ok'",
        "'''it's''' != '' && size(args.content) > 1000 && args.path != 'ok'",
        '"""a"b""" != "" && size(args.content) > 1000 && args.path != "ok"',
        "size( // has(\nargs.content) > 1000",
        "// args.\nsize(args // .path\n.content) > 1000",
        "size( // in \nargs) > 1000",
        "size(args['content']) > 1000",
        "size(args['con' + 'tent']) > 1000",
        r"size(args['conten\x74']) > 1000",
        "'virus' in args.content",
        "'virus' in args['con' + 'tent']",
        "{'name': 'a', 'text': 'x'} in args.files",
        "has(args.content.owner)",
        "has(args.files[0 + 0].text.owner)",
        "args.files.exists // each\n(target, target.text == 'x')",
        "args.files[0].text == 'x'",
        "[args].exists(all, all.content == 'x')",
    ],
)
def test_no_way_of_writing_a_condition_decides_on_what_is_left_out(source):
    with pytest.raises(Undecidable, match="too large to be kept"):
        Condition(source).holds(FACTS)


@pytest.mark.parametrize(
    "source",
    [
        "'path' in args && args['path'].startsWith('/etc')",
        "'content' in args && !('other' in args) && 'text' in args.files[0]",
        "has(args.content) && !has(args.other)",
        "// don't read args.content\nargs.path // or args\n!= 'args.content'",
        "size('''it's args.content''') == 17 && args.args == 1",
        "args.files[0].name == 'a'",
        "args.path == '/etc/a' || size(args.content) > 1000",
    ],
)
def test_a_condition_on_the_rest_is_decided(source):
    assert Condition(source).holds(FACTS)
