"""The reference for the SDK. Griffe reads it from the source, so no optional package has to be imported."""

import re
from collections.abc import Iterator

import griffe

from scripts.manual import ROOT

FOLDERS = {"rescind": "workers", "rescind_fence": "fence", "rescind_controlplane": "controlplane"}
WITH_A_PAGE = ("rescind.Client", "rescind.Run")
OTHER_TYPES = "These are the types of some fields and results. You receive them, and need not import them."
WIDTH = 88

Members = dict[str, griffe.Object]


def pages() -> dict[str, str]:
    loader = griffe.GriffeLoader(search_paths=[ROOT / it for it in FOLDERS.values()], allow_inspection=False)
    package, _, controlplane = (loader.load(name) for name in FOLDERS)
    contents: dict[str, tuple[str, Members]] = {
        name: ("", {name.partition(".")[2]: _target(package[name.partition(".")[2]])}) for name in WITH_A_PAGE
    }
    for module in _public_modules(package):
        names = (name for name in map(str, module.exports) if f"{module.path}.{name}" not in WITH_A_PAGE)
        contents[module.path] = _description(module), {name: _target(module[name]) for name in names}
    plugin = controlplane["pytest_plugin"]
    contents["pytest plugin"] = _description(plugin), _plugin_members(plugin)

    contents["Other types"] = OTHER_TYPES, _unexported_types([it for _, it in contents.values()])

    files = {title: _file(title) for title in contents}
    addresses = {
        member.path: f"{files[title]}#{name}"
        for title, (_, members) in reversed(contents.items())
        for name, member in members.items()
    }
    result = {"sdk.md": "\n".join(f"- [{title}](sdk/{file})" for title, file in files.items())}
    for title, (description, members) in contents.items():
        blocks = [f"# {title}", description]
        for name, member in members.items():
            blocks += _section(name, member, addresses)
        result[f"sdk/{files[title]}"] = "\n\n".join(filter(None, blocks))
    return result


def _file(title: str) -> str:
    return f"{re.sub(r'[. ]', '-', title).lower()}.md"


def _public_modules(module: griffe.Module) -> Iterator[griffe.Module]:
    if module.exports:
        yield module
    for name, member in sorted(module.members.items()):
        if not name.startswith("_") and not member.is_alias and member.is_module:
            yield from _public_modules(member)


def _plugin_members(plugin: griffe.Module) -> Members:
    """The fixtures, and the classes of what they give."""
    modules = [it for it in plugin.members.values() if not it.is_alias and it.is_module]
    own = [it for module in (plugin, *modules) for it in module.members.values() if not it.is_alias]
    return {
        it.name: it for it in own if it.name.startswith("rescind_") or (it.is_class and it.name[0] != "_")
    }


def _unexported_types(listed: list[Members]) -> Members:
    """The classes of the data model that public fields and results lead to, and that no module exports."""
    waiting = [member for members in listed for member in members.values()]
    seen, found = {member.path for member in waiting}, {}
    for member in waiting:
        if member.is_class:
            waiting += [_target(it) for name, it in member.all_members.items() if not name.startswith("_")]
        for path in _named(getattr(member, "annotation", None)):
            if path.startswith("rescind_fence.") and path not in seen:
                seen.add(path)
                waiting.append(_target(member.modules_collection[path]))
                if waiting[-1].is_class and waiting[-1].path == path:
                    found[waiting[-1].name] = waiting[-1]
    return dict(sorted(found.items()))


def _target(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if member.is_alias else member


def _section(name: str, member: griffe.Object, addresses: dict[str, str]) -> Iterator[str]:
    short = name.rpartition(".")[2]
    yield f"{'###' if '.' in name else '##'} `{short}` {{#{name}}}"
    wrapped = _wrapped_method(member)
    member = wrapped or member
    if member.is_class:
        yield from _class(name, member, addresses)
    elif member.is_function:
        keyword = "async def" if "async" in member.labels and not wrapped else "def"
        forms = member.overloads or [member]
        code = "\n".join(_signature(f"{keyword} {short}", form, form.returns) for form in forms)
        decorators = [f"@{it.value}\n" for it in member.decorators if "contextmanager" in str(it.value)]
        code = "".join(decorators) + code
        types = [it for form in forms for it in (*(it.annotation for it in form.parameters), form.returns)]
        yield from (f"```python\n{code}\n```", _description(member), _links(types, addresses, "See "))
    elif member.is_module:
        yield f"See [`{member.path}`]({_file(member.path)})."
    else:
        yield from (f"```python\n{_declaration(member)}\n```", _description(member))


def _class(name: str, cls: griffe.Class, addresses: dict[str, str]) -> Iterator[str]:
    everything = {key: _target(it) for key, it in cls.all_members.items()}
    constructor = everything.get("__init__")
    if constructor and not any(_is_private(it.annotation, addresses) for it in constructor.parameters):
        yield f"```python\n{_signature(name, constructor, None)}\n```"
    yield from (_description(cls), _links(cls.bases, addresses, "A subclass of "))
    members = {key: it for key, it in everything.items() if not key.startswith("_")}
    fields = {key: it for key, it in members.items() if it.is_attribute and not _wrapped_method(it)}
    yield "\n".join(
        f"- `{_declaration(it)}`  \n    {' '.join(_description(it).split())} "
        f"{_links([it.annotation], addresses, 'See ')}".rstrip()
        for it in fields.values()
    )
    # Methods come in the order in which the class lists its bases.
    order = [it.path for it in (cls, *cls.mro())]
    for key, member in sorted(members.items(), key=lambda item: order.index(item[1].parent.path)):
        if key not in fields:
            yield from _section(f"{name}.{key}", member, addresses)


def _wrapped_method(member: griffe.Object) -> griffe.Function | None:
    """The async method behind one of the blocking client's, which are written `name = wrap(Class.name)`."""
    arguments = getattr(getattr(member, "value", None), "arguments", [])
    path = getattr(arguments[0], "canonical_path", "") if len(arguments) == 1 else ""
    if (
        path.startswith("rescind.")
        and path.endswith(f".{member.name}")
        and "class-attribute" in member.labels
    ):
        return _target(member.modules_collection[path])
    return None


def _signature(head: str, function: griffe.Function, returns: object) -> str:
    parts: list[str] = []
    for it in function.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(it.kind.value, "")
        if it.kind.value == "keyword-only" and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if it.name not in ("self", "cls"):
            default = f" = {it.default}" if it.default is not None and not stars else ""
            parts.append(f"{stars}{it.name}{f': {it.annotation}' if it.annotation else ''}{default}")
            if it.kind.value == "positional-only":
                parts = [*(part for part in parts if part != "/"), "/"]
    tail = f" -> {returns}" if returns else ""
    line = f"{head}({', '.join(parts)}){tail}"
    return (
        line
        if len(line) <= WIDTH
        else "\n    ".join([f"{head}(", *(f"{it}," for it in parts)]) + f"\n){tail}"
    )


def _declaration(field: griffe.Attribute) -> str:
    text = f"{field.name}: {field.annotation}" if field.annotation else field.name
    if str(field.value).endswith("auto()"):
        return f"{text} = {field.name.lower()!r}"
    has_default = field.value is not None and field.labels & {"class-attribute", "module-attribute"}
    return f"{text} = {field.value}" if has_default else text


def _description(member: griffe.Object) -> str:
    """The docstring, or else the comment on the lines above a field, an enum member or a constant."""
    if member.docstring:
        return member.docstring.value
    above = member.lines_collection[member.filepath][: member.lineno - 1] if member.is_attribute else []
    comment: list[str] = []
    while above and above[-1].lstrip().startswith("#"):
        comment.insert(0, above.pop().lstrip().lstrip("#:").strip())
    return " ".join(comment)


def _named(annotation: object) -> Iterator[str]:
    """Where each of our own types in an annotation is defined."""
    for part in annotation.iterate(flat=True) if isinstance(annotation, griffe.Expr) else []:
        if isinstance(part, griffe.ExprName) and part.canonical_path.partition(".")[0] in FOLDERS:
            yield part.canonical_path


def _is_private(annotation: object, addresses: dict[str, str]) -> bool:
    return isinstance(annotation, griffe.ExprName) and any(it not in addresses for it in _named(annotation))


def _links(annotations: list[object], addresses: dict[str, str], lead: str) -> str:
    paths = dict.fromkeys(path for it in annotations for path in _named(it) if path in addresses)
    found = ", ".join(f"[`{path.rpartition('.')[2]}`]({addresses[path]})" for path in paths)
    return found and f"{lead}{found}."
