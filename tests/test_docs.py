import re
import runpy
import shlex

import streamidx
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def strip_timings(text):
    return re.sub(r"in [\d.]+ s", "", text)


def test_the_command_reference_is_up_to_date():
    reference = runpy.run_path(ROOT / "scripts" / "reference.py")
    assert reference["PAGE"].read_text("utf-8") == reference["page"](), "run scripts/reference.py"


def test_the_readme_shows_real_output(tmp_path, monkeypatch, command, capsys):
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)
    transcript = "".join(find_code_blocks("README.md", "console"))
    for line, expected_output in re.findall(r"^\$ streamidx (.*)\n((?:[^$].*\n)*)", transcript, re.MULTILINE):
        status, stdout, stderr = command(*shlex.split(line))
        assert (status, strip_timings(stderr + stdout)) == (0, strip_timings(expected_output))
    (code,) = find_code_blocks("README.md", "python")
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*# (.*)", code)


def test_numpy_alone_reads_a_file_as_the_format_says(tmp_path):
    streamidx.build(streamidx.texts(["b a b", "b"]), tmp_path / "index")
    exec(find_code_blocks("docs/format.md", "python")[0], names := {})
    arrays = names["read_arrays"](next((tmp_path / "index").glob("*.postings")))
    assert arrays["postings.lengths"].tolist() == [3, 1]
    assert arrays["postings.group_offsets"].tolist() == [0, 4]
    # One hex digit for each of flags, gap and count code, from the right: a in row 0, b twice in row 0, b in row 1.
    assert int.from_bytes(arrays["postings.entries"][:4].tobytes(), "little") == 0x12_201_02


def test_every_link_leads_to_a_page_and_a_heading():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text("utf-8"))]
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), (page.name, link)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page.name, link)
    assert len(links) > 20
