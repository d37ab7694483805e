"""Check the documentation: its examples run and print what it shows, and its links resolve.

A page's `python` and `sh` blocks run in order, in one empty folder. An `output` block shows what
the block just before it prints, and a block without one must print nothing. `console` and `text`
blocks are not run. `guide_files` supplies the files that a page asks its reader to bring.
"""

import re
import shlex
import sys
import types
from dataclasses import dataclass

import pytest

from tests import guide_files
from tests.conftest import NEEDS_DELTA
from tests.servers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

FENCED_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
EXAMPLE = re.compile(
    r"^```(?P<language>python|sh)\n(?P<code>.*?)^```\n(?:\n```output\n(?P<output>.*?)^```)?",
    re.MULTILINE | re.DOTALL,
)
# A command that is meant to fail says so in a comment, such as "# exits with 3".
EXIT_CODE = re.compile(r"# exits with (\d+)")
USER_ERROR_CODE = 2


@dataclass
class Example:
    """One block of a page that is run, and the output that the page shows for it."""

    language: str
    code: str
    shown_output: str
    line: int  # of the opening fence, from 1


def page_name(page):
    return str(page.relative_to(ROOT))


def find_examples(text):
    return [
        Example(
            language=match["language"],
            code=match["code"],
            shown_output=match["output"] or "",
            line=text.count("\n", 0, match.start()) + 1,
        )
        for match in EXAMPLE.finditer(text)
    ]


def significant_lines(output):
    """Drop blank lines, and collapse a table's padding and rules, whose widths vary."""
    lines = (" ".join(line.split()) for line in output.splitlines())
    return [re.sub("─+", "─", line) for line in lines if line]


def output_matches(shown, printed):
    """Say whether `printed` is the output that a page shows.

    Within a line, `...` stands for any text. On a line of its own it stands for any lines.
    """
    pattern = ""
    for line in significant_lines(shown):
        if line == "...":
            pattern += r"(?:.*\n)*"
        else:
            pattern += ".*".join(map(re.escape, line.split("..."))) + r"\n"
    text = "".join(line + "\n" for line in significant_lines(printed))
    return re.fullmatch(pattern, text) is not None


def run_commands(script, cli):
    """Run the `ndspark` commands of an `sh` block, and return their results and error messages."""
    printed = ""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if not words:
            continue
        assert words[0] == "ndspark", f"put {line!r} in a console block, which is not run"
        stated_code = EXIT_CODE.search(line)
        expected_code = int(stated_code[1]) if stated_code else 0
        outcome = cli(*words[1:])
        assert outcome.code == expected_code, f"{line}\n{outcome.out}\n{outcome.err}"
        printed += outcome.out
        if outcome.code == USER_ERROR_CODE:
            printed += outcome.err
    return printed


@pytest.fixture
def run_example(spark, cli, capsys, tmp_path, monkeypatch):
    """Give a function that runs one example and returns what it printed. Examples share state."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")  # The commands fit their tables to the terminal's width.
    # Functions that are defined in `__main__` are sent to executors by value, as from a notebook.
    module = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)

    def run(page, example):
        if example.language == "sh":
            return run_commands(example.code, cli)
        source = "\n" * example.line + example.code  # Tracebacks then give the page's own lines.
        exec(compile(source, page_name(page), "exec"), vars(module))
        return capsys.readouterr().out

    return run


def pages_with_examples():
    for page in PAGES:
        examples = find_examples(page.read_text())
        if examples:
            uses_delta = any("delta=True" in example.code for example in examples)
            yield pytest.param(page, id=page_name(page), marks=[NEEDS_DELTA] if uses_delta else [])


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_examples_print_what_the_page_shows(page, run_example, tmp_path):
    if page.name in guide_files.BY_PAGE:
        guide_files.BY_PAGE[page.name](tmp_path)
    mismatches = []
    for example in find_examples(page.read_text()):
        printed = run_example(page, example)
        if not output_matches(example.shown_output, printed):
            mismatches.append(
                f"{page_name(page)}:{example.line} shows\n{example.shown_output}\n"
                f"but prints\n{printed}"
            )
    if mismatches:
        pytest.fail("\n".join(mismatches), pytrace=False)


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_every_output_block_follows_an_example(page):
    text = page.read_text()
    checked = [example for example in find_examples(text) if example.shown_output]
    assert len(checked) == len(re.findall("^```output$", text, re.MULTILINE))


@pytest.mark.parametrize(
    ("shown", "printed", "matches"),
    [
        ("a 1\nb 2", "  a    1\n\nb 2  \n", True),
        ("took ... s", "took 1.5 s", True),
        ("first\n...\nlast", "first\n1\n2\nlast", True),
        ("first\n...\nlast", "first\nlast", True),
        ("", "", True),
        ("", "unexpected", False),
        ("a 1", "a 12", False),
        ("1.5", "125", False),
        ("a 1", "a 1\nb 2", False),
        ("a\nb", "b\na", False),
        ("took ... s", "took 1\n2 s", False),
    ],
)
def test_only_spacing_and_ellipses_may_differ_from_the_output(shown, printed, matches):
    assert output_matches(shown, printed) == matches


def heading_anchors(text):
    """Return the anchors that GitHub gives the headings. A repeated one gets -1, -2 and so on."""
    anchors = set()
    for heading in re.findall(r"^#+ (.*)", FENCED_BLOCK.sub("", text), re.MULTILINE):
        slug = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        anchor, repeats = slug, 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{slug}-{repeats}"
        anchors.add(anchor)
    return anchors


def local_links(page):
    prose = re.sub(r"`[^`]*`", "", FENCED_BLOCK.sub("", page.read_text()))
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose)


def broken_links(page):
    """Return the page's links to a file that does not exist, or to a heading that it lacks."""
    broken = []
    for link in local_links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in heading_anchors(target.read_text())):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_to_files_and_headings(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    (tmp_path / "other.md").write_text("# Past 2 GB\n## `--max-drop`\n## Rows\n## Rows\n")
    valid = ["other.md", "other.md#past-2-gb", "other.md#--max-drop", "other.md#rows-1", "#title"]
    broken = ["gone.md", "other.md#title", "other.md#rows-2", "#rows", "#a-comment"]
    links = " ".join(f"[text]({link})" for link in valid + broken)
    page = tmp_path / "page.md"
    page.write_text(f"# Title\n{links}\n```python\n# A comment\nf[0](code)\n```\n")
    assert broken_links(page) == broken


def test_the_index_lists_every_guide_and_reference_page():
    docs = ROOT / "docs"
    pages = [*docs.glob("guides/*.md"), *docs.glob("reference/*.md")]
    listed = {docs / link for link in local_links(docs / "README.md")}
    assert [page_name(page) for page in pages if page not in listed] == []
