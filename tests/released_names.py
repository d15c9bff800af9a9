"""Lists the public names and arguments of a checkout, from its source. It made `stored/api-1.json`.

python tests/released_names.py CHECKOUT > tests/stored/api-N.json
"""

import ast
import json
import sys
from pathlib import Path

PACKAGES = (
    "data_prep",
    "exporting",
    "inference",
    "llm_training",
    "modeling",
    "scripts",
    "training",
    "trainyard",
    "webui",
)


def describe_function(node):
    arguments = node.args
    positional = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]
    keywords = [argument.arg for argument in arguments.kwonlyargs]
    optional = positional[len(positional) - len(arguments.defaults) :]
    optional += [name for name, default in zip(keywords, arguments.kw_defaults, strict=True) if default]
    return {"positional": positional, "keywords": keywords, "optional": optional}


def assigned_names(node):
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]


def describe_body(body, field=None):
    names = {}
    for node in body:
        if isinstance(node, ast.FunctionDef):
            names[node.name] = describe_function(node)
        elif isinstance(node, ast.ClassDef):
            by_keyword = any("kw_only=True" in ast.unparse(decorator) for decorator in node.decorator_list)
            names[node.name] = {"members": describe_body(node.body, "keyword field" if by_keyword else "field")}
        elif isinstance(node, ast.AnnAssign) and field:
            names[node.target.id] = f"{field} with a default" if node.value else field
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names.update(dict.fromkeys(assigned_names(node), "value"))
    return {name: entry for name, entry in names.items() if name in ("__init__", "__call__") or name[0] != "_"}


def describe_checkout(root):
    modules = {}
    for path in sorted(path for package in PACKAGES for path in (root / package).rglob("*.py")):
        parts = path.relative_to(root).with_suffix("").parts
        if parts[-1] != "__main__" and "released" not in parts:
            name = ".".join(parts).removesuffix(".__init__")
            modules[name] = describe_body(ast.parse(path.read_text(encoding="utf-8")).body)
    return modules


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(names)}" for name, names in describe_checkout(Path(sys.argv[1])).items()]
    print("{\n" + ",\n".join(lines) + "\n}")
