"""Writes docs/api.md from the docstrings. Run it as `python docs/build_reference.py`.

It reads the source and imports none of it, so the page is the same on every version of Python.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).resolve().with_name("api.md")
SOURCE = PAGE.parents[1] / "src"
#: The modules on the page. None stands for all the names in the module's `__all__`.
MODULES = {
    "heedful": None,
    "heedful.methods": None,
    "heedful.layers": None,
    "heedful.scene": None,
    "heedful.deployment.policy": ["Policy"],
}
#: Classes that heedful makes for the user, whose constructors are left out.
NOT_CONSTRUCTED = {"Policy"}
#: Members that only heedful itself uses, which are left out.
INTERNAL = {
    *(
        "kind",
        "in_jax",
        "is_adapter",
        "pays_absent_agents",
        "preview",
        "vectorised",
        "agent_layout",
    ),
    *(
        "declared_layout",
        "agent_names",
        "opponents",
        "has_masks",
        "in_units",
        "require_fixed_order",
    ),
    *("close", "unwrapped", "known_offsets", "recipe", "states"),
}
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?:(?: .*)?\n)*)", re.MULTILINE)
WIDTH = 88


class Definition(NamedTuple):
    """A statement that binds a name: a class, a function, an assignment or an outside import."""

    module: str
    node: ast.stmt

    def text(self, part: ast.AST) -> str:
        """Give part of the statement as it is written, on one line."""
        return " ".join(ast.get_source_segment(read(self.module)[0], part).split())

    @property
    def comment(self) -> str:
        """The `#:` lines above the statement, or else the comment at its end."""
        lines, above = read(self.module)[0].splitlines(), []
        for line in reversed(lines[: self.node.lineno - 1]):
            if not line.lstrip().startswith("#:"):
                break
            above.insert(0, line.lstrip().removeprefix("#:").strip())
        return " ".join(above) or lines[self.node.end_lineno - 1].partition("  # ")[2]


class Function(NamedTuple):
    """A function, method, property or constructor, as the page shows it."""

    title: str
    definition: Definition
    docstring: str

    @property
    def is_property(self) -> bool:
        """Whether it is read, and not called."""
        return any(name.endswith("property") for name in decorators(self.definition.node))

    @property
    def parameters(self) -> list[ast.arg]:
        """Its parameters, without `self` or `cls`."""
        found = [part for part in ast.walk(self.definition.node.args) if isinstance(part, ast.arg)]
        found.sort(key=lambda part: (part.lineno, part.col_offset))
        return [part for part in found if part.arg not in ("self", "cls")]

    @property
    def result(self) -> str | None:
        """The annotation of what it returns, or None if it returns nothing."""
        returns = self.definition.node.returns
        text = self.definition.text(returns) if returns else "None"
        return None if text == "None" else text


# Reading the source


@cache
def read(module: str) -> tuple[str, ast.Module]:
    """Give a module's text and its syntax tree."""
    path = SOURCE.joinpath(*module.split("."))
    text = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")
    return text, ast.parse(text)


def statements(parent: ast.AST) -> Iterator[ast.stmt]:
    """Yield the statements of a module or a class, with those under an `if` or a `try`."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, (ast.If, ast.Try, ast.ExceptHandler)):
            yield from statements(node)
        elif isinstance(node, ast.stmt):
            yield node


def names_of(node: ast.stmt) -> list[str]:
    """List the names that a class, a function or an assignment binds."""
    if isinstance(node, (ast.ClassDef, ast.FunctionDef)):
        return [node.name]
    if isinstance(node, (ast.Assign, ast.AnnAssign)):
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        return [part.id for part in getattr(target, "elts", [target]) if isinstance(part, ast.Name)]
    return []


def decorators(node: ast.FunctionDef) -> list[str]:
    """List a function's decorators as text."""
    return [ast.unparse(decorator) for decorator in node.decorator_list]


def find(module: str, name: str) -> Definition | None:
    """Find what a name means in a module, following imports within heedful."""
    for node in statements(read(module)[1]):
        if name in names_of(node):
            return Definition(module, node)
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == name:
                is_ours = node.module.partition(".")[0] == "heedful"
                return find(node.module, alias.name) if is_ours else Definition(module, node)
    return None


def ancestors(cls: Definition) -> Iterator[Definition]:
    """Yield a class's bases within heedful, nearest first."""
    for base in cls.node.bases:
        found = find(cls.module, ast.unparse(base).partition("[")[0])
        if found and isinstance(found.node, ast.ClassDef):
            yield found
            yield from ancestors(found)


def method_docstring(cls: Definition, name: str) -> str:
    """Give a method's own docstring, or else that of the nearest method that it overrides."""
    for each in (cls, *ancestors(cls)):
        for node in statements(each.node):
            if isinstance(node, ast.FunctionDef) and node.name == name and ast.get_docstring(node):
                return ast.get_docstring(node)
    return ""


def sections(docstring: str) -> dict[str, str]:
    """Give the text of each Google-style section, by its heading."""
    return {name: textwrap.dedent(body) for name, body in SECTION.findall(docstring + "\n")}


def entries(section: str) -> dict[str, str]:
    """Read a section's `name: meaning` entries, whose later lines are indented."""
    pairs = (entry.partition(":") for entry in re.split(r"\n(?=\S)", section.strip()) if entry)
    return {name: " ".join(meaning.split()) for name, _, meaning in pairs}


# Choosing what to show


@cache
def contents() -> dict[str, dict[str, Definition]]:
    """Give each module's public names, less those that an earlier module has shown."""
    found, shown = {}, set()
    for module, names in MODULES.items():
        names = names or ast.literal_eval(find(module, "__all__").node.value)
        each = {name: find(module, name) for name in names}
        found[module] = {name: it for name, it in each.items() if it not in shown}
        shown.update(each.values())
    return found


def is_shown(definition: Definition) -> bool:
    """Say whether a definition has an entry of its own on the page."""
    return any(definition in names.values() for names in contents().values())


def members(cls: Definition) -> dict[str, Definition]:
    """Give a class's members, with those of any base that has no entry of its own."""
    found = {}
    for each in (cls, *ancestors(cls)):
        if each != cls and is_shown(each):
            break
        for node in statements(each.node):
            for name in names_of(node):
                if name == "__init__" or not (name.startswith("_") or name in INTERNAL):
                    found.setdefault(name, Definition(each.module, node))
    return found


def functions_of(name: str, definition: Definition) -> list[Function]:
    """List what the page shows for a function, or for a class's constructor and methods."""
    node = definition.node
    if isinstance(node, ast.FunctionDef):
        return [Function(name, definition, ast.get_docstring(node) or "")]
    found = []
    for key, member in members(definition).items() if isinstance(node, ast.ClassDef) else ():
        if not isinstance(member.node, ast.FunctionDef):
            continue
        if key == "__init__":
            if name not in NOT_CONSTRUCTED:
                both = (ast.get_docstring(each) or "" for each in (node, member.node))
                found.append(Function(name, member, "\n\n".join(both)))
            continue
        is_above = any(key in members(base) for base in ancestors(definition) if is_shown(base))
        if ast.get_docstring(member.node) or not is_above:
            found.append(Function(f"{name}.{key}", member, method_docstring(definition, key)))
    return found


# Writing Markdown, as lists of blocks


def link(title: str) -> str:
    """Link to a heading on the page."""
    anchor = re.sub(r"[^\w-]", "", title.lower())
    return f"[`{title}`](#{anchor})"


def bullets(items: dict[str, str]) -> str:
    """List pieces of code, each with its meaning if it has one."""
    return "\n".join(f"- `{k}`: {v}" if v else f"- `{k}`" for k, v in items.items())


def signature(function: Function) -> str:
    """Show a signature with its annotations and defaults as they are written."""
    definition, arguments = function.definition, function.definition.node.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    defaults.update(zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True))
    parts = []
    for parameter in function.parameters:
        if arguments.kwonlyargs[:1] == [parameter] and not arguments.vararg:
            parts.append("*")
        stars = {arguments.vararg: "*", arguments.kwarg: "**"}.get(parameter, "")
        default = f" = {definition.text(defaults[parameter])}" if defaults.get(parameter) else ""
        parts.append(stars + definition.text(parameter) + default)
        if arguments.posonlyargs[-1:] == [parameter]:
            parts.append("/")
    result = f" -> {function.result}" if function.result else ""
    text = f"{function.title}({', '.join(parts)}){result}"
    if function.is_property:
        text = f"{function.title}: {function.result}"
    elif len(text) > WIDTH:
        text = "\n".join([f"{function.title}(", *(f"    {part}," for part in parts), f"){result}"])
    return f"```python\n{text}\n```"


def prose(docstring: str) -> list[str]:
    """Turn a docstring into Markdown, all but its `Attributes:`, which go with the fields."""
    blocks = []
    for index, part in enumerate(re.split(r"(```.*?```)", docstring, flags=re.DOTALL)):
        if index % 2:
            blocks.append(part)
            continue
        text = SECTION.sub("\n", part + "\n")
        for block in filter(str.strip, re.split(r"\n\n+(?=\S)|(?<=:)\n+(?=    )", text)):
            if block.lstrip("\n").startswith("    "):
                blocks.append(f"```python\n{textwrap.dedent(block).strip()}\n```")
            else:
                blocks.append(re.sub(r"\n(?!- ) *", " ", block.strip()))
    for heading, text in sections(docstring).items():
        if heading in ("Args", "Raises"):
            blocks += [
                "**Arguments**" if heading == "Args" else "**Raises**",
                bullets(entries(text)),
            ]
        elif heading != "Attributes":
            blocks.append(f"**{heading}:** " + re.sub(r"\n(?!- ) *", " ", text.strip()))
    return blocks


def describe_function(function: Function, heading: str) -> list[str]:
    """Write the entry of a function, a method or a property."""
    blocks = [f"{heading} `{function.title}`", signature(function), *prose(function.docstring)]
    if "abstractmethod" in decorators(function.definition.node):
        blocks.insert(2, "*A subclass must define this.*")
    return blocks


def describe_class(name: str, cls: Definition) -> list[str]:
    """Write the entry of a class, with its fields and then its methods."""
    docstring, functions = ast.get_docstring(cls.node) or "", functions_of(name, cls)
    blocks = [f"### `{name}`", *prose(docstring)]
    if constructor := next((each for each in functions if each.title == name), None):
        blocks = describe_function(constructor, "###")
    for base in cls.node.bases:
        found = find(cls.module, ast.unparse(base))
        if found and is_shown(found):
            blocks.append(f"A subclass of {link(found.node.name)}.")
        elif cls.text(base).endswith("Error"):
            blocks.append(f"A subclass of `{cls.text(base)}`.")
    meanings, fields = entries(sections(docstring).get("Attributes", "")), {}
    for key, member in members(cls).items():
        if isinstance(member.node, (ast.Assign, ast.AnnAssign)):
            fields[member.text(member.node)] = meanings.pop(key, "") or member.comment
    if fields or meanings:
        blocks += ["**Fields**", bullets(fields | meanings)]
    for function in functions:
        if function != constructor:
            blocks += describe_function(function, "####")
    return blocks


def page() -> str:
    """Make the text of docs/api.md."""
    index, body = [], []
    for module, names in contents().items():
        functions = [name for name, it in names.items() if isinstance(it.node, ast.FunctionDef)]
        classes = [name for name, it in names.items() if isinstance(it.node, ast.ClassDef)]
        index.append(f"| {link(module)} | {', '.join(map(link, functions + classes))} |")
        body += [f"## `{module}`", *prose(ast.get_docstring(read(module)[1]) or "")]
        others = {}
        for name, it in sorted(names.items(), key=lambda item: item[1].node.lineno):
            if isinstance(it.node, ast.ImportFrom):
                others[name] = f"The same as `{it.node.module}.{name}`."
            elif name not in functions + classes:
                others[it.text(it.node)] = it.comment
        if others:
            body.append(bullets(others))
        for name in functions:
            body += describe_function(functions_of(name, names[name])[0], "###")
        for name in classes:
            body += describe_class(name, names[name])
    head = [
        "# API reference",
        "This page is made from the docstrings by `python docs/build_reference.py`."
        " A name that two modules offer is shown under the first.",
        "\n".join(["| Module | Functions and classes |", "|---|---|", *index]),
    ]
    return "\n\n".join(head + body) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
