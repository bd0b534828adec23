"""What a function's JSON schema says about its arguments."""

from collections.abc import Mapping
from typing import Any

from ctx2lora.serve.chat.reader import Function

_TYPE_NAMES = {
    str: "string", bool: "boolean", int: "integer", float: "number", list: "array",
    dict: "object", type(None): "null",
}  # fmt: skip


def declared_properties(function: Function) -> dict[str, Any]:
    root, properties = function.get("parameters"), dict[str, Any]()
    for schema in alternatives(root, root):
        if isinstance(declared_here := schema.get("properties"), dict):
            properties |= declared_here
    return properties


def alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schema, and all that it refers to or is a union of."""
    found: dict[int, dict[str, Any]] = {}
    unseen = [schema]
    while unseen:
        if isinstance(schema := unseen.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            for union in ("anyOf", "oneOf", "allOf"):
                unseen += schema[union] if isinstance(schema.get(union), list) else []
            if isinstance(reference := schema.get("$ref"), str):
                target = root
                for step in reference.split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                unseen.append(target)
    return list(found.values())


def listed_values(schema: Mapping[str, Any]) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def allowed_types(schema: Any, root: Any) -> set[str]:
    """The JSON types that a schema allows, or none if it leaves the type open."""
    types: set[str] = set()
    for each in alternatives(schema, root):
        declared = each.get("type")
        types.update(map(str, declared if isinstance(declared, list) else filter(None, [declared])))
        types.update(map(json_type, listed_values(each)))
        types.update(["null"] if each.get("nullable") else [])
    return types


def json_type(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def in_declared_order(value: Any, root: Any) -> Any:
    """Sorts objects' keys as the schema lists them, since llguidance takes no other order."""

    def declared(tree: Any) -> list[dict[str, Any]]:
        if not isinstance(tree, dict | list):
            return []
        children = tree.values() if isinstance(tree, dict) else tree
        below = [each for child in children for each in declared(child)]
        declared_here = tree.get("properties") if isinstance(tree, dict) else None
        return [declared_here, *below] if isinstance(declared_here, dict) else below

    def ordered(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(ordered, value))
        if not isinstance(value, dict):
            return value
        # The object's own schema is taken to be the one that has the most nearly the same keys.
        order = min(orders, key=lambda keys: len(keys.keys() ^ value.keys()), default={})
        keys = [key for key in order if key in value] + [key for key in value if key not in order]
        return {key: ordered(value[key]) for key in keys}

    orders = declared(root)
    return ordered(value)
