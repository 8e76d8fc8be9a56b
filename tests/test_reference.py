"""The API reference is current, and the docstrings that it is made from are complete."""

import ast
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

spec = spec_from_file_location("reference", Path(__file__).parents[1] / "docs/build_reference.py")
reference = module_from_spec(spec)
spec.loader.exec_module(reference)


def undocumented(module, parent, title):
    """Yield the public classes, functions and methods in a module or class with no docstring."""
    for node in reference.statements(parent):
        if not isinstance(node, (ast.ClassDef, ast.FunctionDef)):
            continue
        docstring = ast.get_docstring(node)
        if isinstance(node, ast.ClassDef):
            yield from undocumented(module, node, f"{title}.{node.name}")
        elif isinstance(parent, ast.ClassDef):
            docstring = reference.method_docstring(reference.Definition(module, parent), node.name)
        if not docstring and not node.name.startswith("_"):
            yield f"{title}.{node.name}"


def omissions(function):
    """Yield what a docstring fails to say, or says wrongly, of the arguments and the result."""
    sections = reference.sections(function.docstring)
    named = [name.lstrip("*") for name in reference.entries(sections.get("Args", ""))]
    taken = [parameter.arg for parameter in function.parameters]
    yield from (f"`Args:` lacks {name}" for name in taken if name not in named)
    yield from (f"{name} is not an argument" for name in named if name not in taken)
    if function.result and not sections.keys() & {"Returns", "Yields"}:
        yield "no `Returns:`"


def test_the_page_is_current():
    is_current = reference.PAGE.read_text("utf-8") == reference.page()
    assert is_current, "docs/api.md is out of date. Run: python docs/build_reference.py"


def test_every_module_and_public_name_has_a_docstring():
    missing = []
    for file in sorted((reference.SOURCE / "heedful").rglob("*.py")):
        parts = file.relative_to(reference.SOURCE).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        tree = reference.read(module)[1]
        if not ast.get_docstring(tree):
            missing.append(module)
        missing += undocumented(module, tree, module)
    assert not missing, "These have no docstring:\n" + "\n".join(missing)


def test_the_reference_explains_every_argument_and_result():
    problems = [
        f"{function.title}: {', '.join(found)}"
        for names in reference.contents().values()
        for name, definition in names.items()
        for function in reference.functions_of(name, definition)
        if not function.is_property and (found := list(omissions(function)))
    ]
    assert not problems, "These docstrings are incomplete:\n" + "\n".join(problems)
