import re
from pathlib import Path

import pytest

from heedful.config import registry
from heedful.config.recipe import FIXED_SCHEMAS
from heedful.config.validation import schema_of

ROOT = Path(__file__).parents[1]


def quoted(page):
    return set(re.findall(r"`(\w+)", (ROOT / "docs" / page).read_text("utf-8")))


@pytest.mark.parametrize("kind", registry.BUILT_IN)
def test_every_setting_of_a_world_or_method_is_documented(kind):
    schemas = [schema_of(registry.load(kind, name)) for name in registry.BUILT_IN[kind]]
    assert not {key for schema in schemas for key in schema.model_fields} - quoted(f"{kind}s.md")


def test_every_other_setting_is_documented():
    keys = {key for schema in FIXED_SCHEMAS.values() for key in schema.model_fields}
    assert not keys - quoted("settings.md")


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!http)([^)#]+)", prose)
    assert not [link for link in links if not (page.parent / link).exists()]
