import ast
import inspect
import re
from collections import defaultdict
from importlib import import_module

import pytest

from docs import generate_settings
from tests.docs.pages import PAGES, ROOT, prose

PACKAGES = ["", ".data", ".distributed", ".inference", ".layers", ".metrics", ".models", ".ops", ".optim"]
# Calls of other packages, of the user's own functions, and in formulas.
OTHERS = {
    *("backward", "c", "collect", "destroy_process_group", "floor", "inference_mode", "init", "item"),
    *("mix", "no_grad", "set_multithreading_enabled", "start_run", "tower"),
}


def name_of(page):
    return page.stem


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def inline_code(page):
    return re.findall(r"`([^`]+)`", prose(page))


def test_the_settings_page_is_current():
    assert generate_settings.PAGE.read_text() == generate_settings.page(), "run `make docs`"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.is_file(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/(\w+)\.md\)", prose(ROOT / "README.md")))
    assert listed == {page.stem for page in PAGES} - {"README"}


def test_the_files_that_the_internals_name_exist():
    named = [code for code in inline_code(ROOT / "docs/internals.md") if re.fullmatch(r"[a-z_/]+\.py", code)]
    assert named
    assert [path for path in named if not ((ROOT / path).exists() or (ROOT / "recsys" / path).exists())] == []


@pytest.fixture(scope="module")
def signatures():
    """By name, of the public functions, classes and methods."""
    found = defaultdict(list)
    for package in (import_module(f"recsys{name}") for name in PACKAGES):
        for name in package.__all__:
            value = getattr(package, name)
            if not inspect.isclass(value) or not issubclass(value, BaseException):
                found[name].append(inspect.signature(value))
            for method in dir(value) if inspect.isclass(value) else ():
                if inspect.isfunction(member := getattr(value, method, None)) or inspect.ismethod(member):
                    parameters = inspect.signature(member).parameters.values()
                    found[method].append(inspect.Signature([p for p in parameters if p.name != "self"]))
    return found


def accepts(signature, call):
    """`name()` only names a function, and `**settings` stands for any keywords."""
    keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    try:
        (signature.bind if call.args or keywords else signature.bind_partial)(*call.args, **keywords)
    except TypeError:
        return False
    return True


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_each_call_in_the_text_fits_a_signature(page, signatures):
    for code in inline_code(page):
        if not re.fullmatch(r"[A-Za-z][\w.]*\([^()]*(\([^()]*\)[^()]*)?\)", code):
            continue
        name = code.partition("(")[0].rpartition(".")[2]
        if name not in OTHERS:
            call = ast.parse(code, mode="eval").body
            assert any(accepts(signature, call) for signature in signatures[name]), code
