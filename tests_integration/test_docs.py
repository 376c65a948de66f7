"""The Python examples outside the packages. `test_packaging.py` runs those in their READMEs."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("*/*.md"), *ROOT.glob("integrations/*/*.md")]
EXAMPLES = {
    str(page.relative_to(ROOT)): "\n".join(blocks)
    for page in sorted(PAGES)
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    and not page.parent.name.startswith(".")
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, run_on_cpu, tmp_path):
    (tmp_path / "example.py").write_text(f"{EXAMPLES[page]}\nprint('reached the end')", "utf-8")
    ranks = 2 if "init_device_mesh" in EXAMPLES[page] else 1
    assert run_on_cpu("example.py", ranks=ranks).count("reached the end") == ranks


def test_links_lead_somewhere():
    pages = [
        page
        for page in [*PAGES, *ROOT.glob("packages/*/*.md")]
        if not page.parent.name.startswith(".")
    ]
    links = [
        (page, link)
        for page in pages
        for link in re.findall(r"\]\(([^):#]+)[)#]", page.read_text("utf-8"))
    ]
    assert links
    assert [(page, link) for page, link in links if not (page.parent / link).exists()] == []
