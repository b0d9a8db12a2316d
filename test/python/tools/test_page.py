"""The page of `checked-nccl explain --html`, in Chromium."""

import os
import shutil

import pytest

from tools.command import (
    HOSTILE,
    amend,
    call,
    report,
    save_job,
    save_large_job,
    save_stall,
    wait,
    waiting,
)
from tools.test_explain import STRAYS, explain

pytestmark = pytest.mark.full_only
QUICK_EXIT = True

CSS = "css selector"


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver  # The brief run does not install it.

    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (
        "--headless",
        "--no-sandbox",  # CI runs as root.
        "--disable-dev-shm-usage",
        "--window-size=1280,800",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
    ):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


@pytest.fixture
def view(browser, tmp_path):
    def open_page(folder, *options):
        explain(folder, "--html", tmp_path / "page.html", *options)
        browser.get((tmp_path / "page.html").as_uri())
        return browser

    yield open_page
    assert browser.get_log("browser") == []


def texts(page, selector):
    return [element.text for element in page.find_elements(CSS, selector)]


def is_in_sight(page, element):
    script = """
        const box = arguments[0].getBoundingClientRect();
        const seen = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
        return arguments[0].contains(seen);
    """
    return page.execute_script(script, element)


def test_a_real_job_opens_at_its_divergence_and_shows_source_on_a_click(run, view):
    job = run(STRAYS, 3)
    page = view(job.folder / "reports")
    assert page.title == job.report("mismatch", [2])["text"].splitlines()[0]
    assert texts(page, ".timeline tbody th") == ["ranks 0-1\n2 ranks", "rank 2\nsuspect"]
    assert texts(page, "th.divergence") == ["call 81\nfirst divergence: different lines"]
    usual, odd = page.find_elements(CSS, "td.divergence button")
    assert is_in_sight(page, odd)
    colours = {cell.value_of_css_property("background-color") for cell in (usual, odd)}
    assert len(colours) == 2

    assert texts(page, "aside mark") == []
    odd.click()
    assert [line.split()[1] for line in texts(page, "aside mark")[:2]] == [
        "dist.all_reduce(torch.ones(1))",
        "log()",
    ]
    assert texts(page, "aside h4")[0].endswith("in accuracy")
    usual.send_keys("\n")
    assert texts(page, "aside h4")[0].endswith("in loss")
    assert page.execute_script("return performance.getEntriesByType('resource')") == []


def test_a_thousand_ranks_fit_on_one_screen_and_moved_source_is_found(view, tmp_path):
    (tmp_path / "checkout/app").mkdir(parents=True)
    (tmp_path / "checkout/app/train.py").write_text("one\ntwo\nthree\nfour\n")
    page = view(save_large_job(tmp_path / "out", "/gone/app/train.py"), "--source=checkout")
    assert texts(page, "tbody th") == ["ranks 0-699,701-1023\n1,023 ranks", "rank 700\nsuspect"]
    odd = page.find_elements(CSS, ".odd button")
    assert [is_in_sight(page, cell) for cell in odd] == [True, True]
    odd[0].click()
    assert texts(page, "aside mark")[0].split() == ["3", "three"]
    assert (tmp_path / "page.html").stat().st_size < 100_000


def test_users_text_stays_text(view, tmp_path):
    source = tmp_path / "<img src=x>\"'.py"
    source.write_text("</template><h1>forged</h1>\n")
    os.utime(source, ns=(3 * 10**18, 3 * 10**18))
    calls = [[call(1, text=HOSTILE, vote='"><h1>', purpose=HOSTILE)], []]
    page = view(save_job(tmp_path / "out", calls, report(text=HOSTILE), name=HOSTILE, file=source))
    page.find_element(CSS, "button").click()
    assert page.title.startswith(r"\x1b[2J</td><script>")
    assert [len(page.find_elements(CSS, tag)) for tag in ("script", "h1", "img")] == [1, 1, 0]
    assert texts(page, "aside mark")[0].endswith("</template><h1>forged</h1>")
    assert "has changed since the job ran" in texts(page, "aside")[0]


def test_a_stall_shows_who_waited_for_whom_and_each_ranks_waiting_time(view, tmp_path):
    (tmp_path / "train.py").write_text("one\ntwo\nthree\n")
    folder = save_stall(tmp_path / "out")
    amend(folder, 3, {"waiting": waiting(41, place=HOSTILE)}, waits=[wait(2, call=HOSTILE)])
    page = view(folder, "--source=.")
    assert page.title == "checked_nccl: the headline"
    assert texts(page, ".standstill summary")[0].endswith("held up by rank 2")
    assert texts(page, ".standstill th") == ["rank 2", "ranks 0-1", "rank 3"]
    page.find_element(CSS, ".standstill button").click()
    assert texts(page, "aside mark")[0].split() == ["3", "three"]
    assert "waited 40 s of 100 s (40%) for rank 2" in texts(page, "main > p")[0]
    assert [row.split()[:5] for row in texts(page, ".waiting tbody tr")[:2]] == [
        ["rank", "2,", "straggler", "1.0", "s"],
        ["rank", "0", "41", "s", "41%"],
    ]
    bars = [bar.get_property("value") for bar in page.find_elements(CSS, "meter")]
    assert bars == [0.01, 0.41, 0.41, 0.41]
    assert len(page.find_elements(CSS, "script")) == 1


def test_only_python_files_are_copied_into_the_page(view, tmp_path):
    (tmp_path / "notes.txt").write_text("private\n")
    page = view(save_job(tmp_path / "out", [[call(1)]], file=tmp_path / "notes.txt"))
    page.find_element(CSS, "button").click()
    assert "notes.txt was not found" in texts(page, "aside")[0]
    assert "private" not in (tmp_path / "page.html").read_text()
