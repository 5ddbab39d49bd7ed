import ast
import re
import runpy
from urllib.parse import unquote, urlsplit

import pytest
from cyclopts import CycloptsError
from docs.manual import PAGES, ROOT, Block, anchors, blocks, commands, inline, tokens

from docs import examples, shell
from skerry.errors import UserError

CHECKS = {
    "sh": shell.check_sh,
    "toml": examples.check_toml,
    "python": examples.check_python,
    "csv": examples.check_csv,
    "json": examples.check_json,
    "yaml": examples.check_yaml,
    "text": examples.check_text,
}
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(block):
    assert block.kind in CHECKS, f"a block needs one of the kinds {list(CHECKS)}"
    CHECKS[block.kind](block)


@pytest.mark.parametrize("block", [block for page in PAGES for block in blocks(page)], ids=str)
def test_a_block_could_work(block):
    check(block)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("", "skerry train quickstart"),
        ("text", "$ skerry trian"),
        ("toml", "step = 3"),
        ("toml", "# words.toml\nmodel = 'a/b'"),
        ("toml", "rewards = ['similar']"),
        ("toml", "[sweep.parameters]\n'optimizer.rate' = [1]"),
        ("python", "from skerry.envs import Stop"),
        ("python", "import skerry\nskerry.trian()"),
        ("python", "import skerry\nskerry.train('quickstart', {'step': 1})"),
        ("csv", "a,b\n1,2,3"),
        ("sh", "cd x && skerry trian quickstart"),
        ("sh", "skerry train slowstart"),
        ("sh", "skerry train quickstart --sett seed=1"),
        ("sh", "skerry train mine.toml \\\n  --set optimizer.rate=1"),
        ("sh", "SKERRY_OPTIMIZER__RATE=1 skerry train quickstart"),
        ("sh", "prefect worker start --puddle skerry-cpu"),
        ("sh", "prefect deployment run fit/default"),
        ("sh", "python3 infra/bootstrap.py benchmark --no-such-option"),
        ("sh", "python benchmarks/missing.py"),
        ("sh", "pip install '.[missing]'"),
        ("sh", "docker build -f infra/Dockerfile --target tpu ."),
        ("sh", "docker compose exec drivers skerry trian"),
        ("sh", "kubectl apply -k infra"),
        ("sh", "export KEY=$(unheard-of)"),
    ],
)
def test_a_block_that_could_not_work_fails(kind, text):
    with pytest.raises((AssertionError, CycloptsError, UserError, ImportError, FileNotFoundError)):
        check(Block(PAGES[0], 1, kind, text))


@for_each_page
def test_commands_in_the_text_exist(page):
    for code in (token.content for token in inline(page, "code_inline")):
        program, *arguments = code.split() or [""]
        if program == "skerry":
            shell.check_mention(arguments)
        elif arguments and program in ("python", "python3", "pip", "pytest", "prefect"):
            shell.check_command(page, next(commands(code)))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for token in inline(page, "link_open", "image"):
        link = urlsplit(token.attrs.get("href") or token.attrs["src"])
        target = page.parent / unquote(link.path) if link.path else page
        if not (link.scheme or (target.exists() and (not link.fragment or link.fragment in anchors(target)))):
            broken.append(link.geturl())
    assert broken == []


def test_the_settings_page_is_current_and_explains_every_key():
    reference = runpy.run_path(str(ROOT / "docs/write_settings.py"))["Reference"]()
    assert reference.undocumented == [], "these need a docstring"
    page = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    assert page == reference.page(), "run `python docs/write_settings.py`"


def test_troubleshooting_quotes_real_messages():
    files = [file for folder in ("skerry", "flows", "tasks") for file in (ROOT / folder).rglob("*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))]
    source = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    page = tokens(ROOT / "docs/troubleshooting.md")
    first_cells = [page[at + 2].content for at, token in enumerate(page) if token.type == "tr_open"]
    messages = [match[1] for cell in first_cells if (match := re.fullmatch("`([^`]*)`", cell))]
    assert len(messages) > 30
    assert [text for text in messages if not all(part.strip() in source for part in text.split("…"))] == []
