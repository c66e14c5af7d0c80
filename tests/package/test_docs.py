"""The examples in the README, the docs and the docstrings run."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import cuquant as cq

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
REFERENCE = ROOT / "docs/reference.md"
NEEDS_GPU, NOT_RUN = "# needs a GPU", "# not run"


def examples(page, with_gpu):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    left_out = (NOT_RUN,) if with_gpu else (NOT_RUN, NEEDS_GPU)
    return [block for block in blocks if not block.startswith(left_out)]


def runs():
    for page in PAGES:
        on_host, on_gpu = examples(page, False), examples(page, True)
        if on_host:
            yield pytest.param(on_host, id=page.name)
        if on_gpu != on_host:
            yield pytest.param(on_gpu, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize("blocks", list(runs()))
def test_a_page_runs_from_top_to_bottom(blocks, tmp_path, monkeypatch):
    for framework in re.findall(r"^import (torch|jax)", "".join(blocks), re.MULTILINE):
        pytest.importorskip(framework)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in blocks:
        exec(block, namespace)


def test_docstring_examples():
    runner = doctest.DocTestRunner()
    for name in cq.__all__:
        for test in doctest.DocTestFinder().find(getattr(cq, name), name, globs=vars(cq)):
            runner.run(test)
    assert runner.tries and not runner.failures


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def spelling(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return str(bare).replace("<class 'ml_dtypes.bfloat16'>", "bfloat16")


def test_the_reference_page_has_each_signature_of_nn():
    nn, page = pytest.importorskip("cuquant.nn", exc_type=ImportError), REFERENCE.read_text()
    for name in nn.__all__:
        assert f"`{name}{spelling(getattr(nn, name))}`" in page


@pytest.mark.parametrize("name", cq.__all__)
def test_the_reference_page_has_each_signature(name):
    page, function = REFERENCE.read_text(), getattr(cq, name)
    signature, spelled = inspect.signature(function), spelling(function)
    if f"`{name}(" in page:
        assert f"`{name}{spelled}`" in page
    elif name.endswith("_backward"):
        forward = inspect.signature(getattr(cq, name.removesuffix("_backward")))
        added = {"grad", "return_dense", "return_scale_grad"}
        assert set(signature.parameters) == set(forward.parameters) | added
    else:
        assert re.search(rf"{re.escape(spelled)}` \| likewise .*`{name}`", page)
