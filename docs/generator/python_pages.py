"""The pages of the Python API and of the aggregator's settings, from the source's docstrings."""

from functools import cache

import griffe
from markdown_text import table

_PACKAGES = "fcil_proto", "fcil_learning", "fcil_edge", "fcil_aggregator", "fcil_fleet"
_FRONTS = "Device", "AsyncDevice", "Predictor", "Extractor", "Budget"
_LONGEST_SIGNATURE = 72


def sdk():
    exported = _exported("fcil_edge")
    errors = {name: item for name, item in exported.items() if name.endswith("Error")}
    yield "# Python API"
    yield "Import these from `fcil_edge`, and `Fleet` from `fcil_fleet`."
    for item in *(exported[name] for name in _FRONTS), _exported("fcil_fleet")["Fleet"]:
        yield from _class(item, "##")
    yield "## Results"
    for name, item in exported.items():
        if name not in _FRONTS and name not in errors:
            yield from _class(item, "###")
    yield "## Errors"
    rows = (
        (f"`{name}`", f"`{item.bases[0]}`", item.docstring.value) for name, item in errors.items()
    )
    yield table(["Error", "A kind of", "Meaning"], rows)


def methods():
    yield "# API for methods"
    yield "Import these from `fcil_learning.methods` to [write a method](../guides/own-method.md)."
    for item in _exported("fcil_learning.methods").values():
        if item.is_class:
            yield from _class(item, "##")


def settings():
    item = _modules()["fcil_aggregator.settings.Settings"]
    rows = (
        (f"`{field.name}`", field.docstring.value + _toml_default(str(field.value)))
        for field in item.attributes.values()
        if "property" not in field.labels
    )
    yield "# Settings"
    yield item.docstring.value
    yield table(["Key", "Meaning"], rows)


def _toml_default(value):
    toml = value.lower().replace("'", '"')
    return "" if value == "None" else f" Default: `{toml}`."


@cache
def _modules():
    loader = griffe.GriffeLoader(docstring_parser="google", docstring_options={"warnings": False})
    for package in _PACKAGES:
        loader.load(package)
    return loader.modules_collection


def _exported(module_name):
    module = _modules()[module_name]
    return {name: module[name] for name in module.exports}


def _class(item, level):
    members = [member for member in item.all_members.values() if not member.name.startswith("_")]
    yield f"{level} `{item.name}`"
    if "__init__" in item.members and "dataclass" not in item.labels:
        yield _signature(item.name, item["__init__"])
    yield from _docstring(item)
    attributes = [member for member in members if member.is_attribute]
    yield table(["Attribute", "Type", "Meaning"], _attribute_rows(item, attributes))
    for method in sorted(members, key=lambda member: member.name):
        if method.is_function:
            yield f"{level}# `{item.name}.{method.name}`"
            yield _signature(("async " if "async" in method.labels else "") + method.name, method)
            yield from _docstring(method)


def _attribute_rows(item, attributes):
    """Yield the attributes that are described, by their own docstring or by their class's."""
    described = {
        entry.name: entry.description
        for section in _sections(item)
        if section.kind is griffe.DocstringSectionKind.attributes
        for entry in section.value
    }
    for field in attributes:
        meaning = field.docstring.value if field.docstring else described.get(field.name, "")
        if meaning or (field.annotation and not described):
            yield f"`{field.name}`", f"`{field.annotation}`" if field.annotation else "", meaning


def _sections(item):
    return item.docstring.parsed if item.docstring else []


def _signature(name, function):
    parts, kinds = [], griffe.ParameterKind
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is kinds.keyword_only and not any(x.startswith("*") for x in parts):
            parts.append("*")
        if stars := {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind):
            parts.append(stars + parameter.name)
        elif parameter.default is None:
            parts.append(parameter.name)
        else:
            parts.append(f"{parameter.name}={_default(parameter.default)}")
    result = f" -> {function.returns}" if str(function.returns) != "None" else ""
    line = f"{name}({', '.join(parts)}){result}"
    if len(line) > _LONGEST_SIGNATURE:
        line = f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){result}"
    return f"```text\n{line}\n```"


def _default(value):
    """Return a default's value in place of the name of the constant that holds it."""
    if isinstance(value, griffe.ExprName) and value.name.isupper():
        return _modules()[value.canonical_path].value
    return value


def _docstring(item):
    kinds = griffe.DocstringSectionKind
    for section in _sections(item):
        if section.kind is kinds.text:
            yield section.value
        elif section.kind is kinds.parameters:
            rows = ((f"`{entry.name}`", entry.description) for entry in section.value)
            yield table(["Argument", "Meaning"], rows)
        elif section.kind is kinds.raises:
            rows = ((f"`{entry.annotation}`", entry.description) for entry in section.value)
            yield table(["Raises", "When"], rows)
        elif section.kind is not kinds.attributes:
            text = " ".join(entry.description for entry in section.value)
            yield f"**{section.kind.value.capitalize()}:** {text}"
