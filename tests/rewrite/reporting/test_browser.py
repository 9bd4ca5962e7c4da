"""Reports as Chromium shows them."""

import shutil

import pytest

import rewrite

OVERLAPS = """
const found = [];
for (const svg of document.querySelectorAll("svg")) {
    const texts = [...svg.querySelectorAll("text")].map(t => [t.textContent, t.getBoundingClientRect()]);
    texts.forEach(([one, a], k) => texts.slice(k + 1).forEach(([other, b]) => {
        // A line of text is about a fifth higher than its letters.
        const high = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 0.2 * Math.min(a.height, b.height);
        if (high && Math.min(a.right, b.right) - Math.max(a.left, b.left) > 0.5) found.push([one, other]);
    }));
}
return found;
"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    driver = shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("no browser is installed: this needs chromium and chromedriver on the PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # Chromium's sandbox does not start as root, as which containers run.
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-component-update"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


@pytest.fixture
def show(browser, tmp_path):
    def opened(result, width=1500, scheme="light"):
        rewrite.report(result, tmp_path / "x.html")
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        browser.set_window_size(width, 1000)
        browser.get((tmp_path / "x.html").as_uri())
        return browser

    return opened


def every(page, selector):
    return page.find_elements("css selector", selector)


def test_the_page_fetches_nothing_and_no_text_overlaps(show, forms):
    page = show(forms)
    page.execute_script("document.querySelectorAll('details').forEach(d => d.open = true)")
    assert len(every(page, "svg text")) > 200
    assert page.execute_script(OVERLAPS) == []
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert page.get_log("browser") == []


def test_before_and_after_stand_side_by_side_or_stacked(show, tiled):
    page = show(tiled)
    before, after = every(page, ".stack + .panes svg")
    assert before.rect["y"] == after.rect["y"] and before.rect["x"] + before.rect["width"] < after.rect["x"]
    every(page, ".stack input")[0].click()
    assert before.rect["x"] == after.rect["x"] and before.rect["y"] + before.rect["height"] < after.rect["y"]


def test_a_stage_opens_on_its_highlighted_steps(show, tiled):
    stage = every(show(tiled), ".stage")[1]
    assert not any(mark.is_displayed() for mark in every(stage, ".marked"))
    every(stage, "summary")[0].click()
    assert every(stage, ".marked")[0].is_displayed()


def test_a_narrow_window_does_not_scroll_sideways(show, tiled):
    page = show(tiled, width=520)
    assert page.execute_script("const e = document.documentElement; return e.scrollWidth <= e.clientWidth")


@pytest.mark.parametrize(
    "scheme, paper, ink",
    [("light", "rgb(255, 255, 255)", "rgb(31, 35, 40)"), ("dark", "rgb(13, 17, 23)", "rgb(230, 237, 243)")],
)
def test_drawings_follow_the_colour_scheme(show, refuted, scheme, paper, ink):
    page = show(refuted, scheme=scheme)
    assert every(page, "svg .paper")[0].value_of_css_property("fill") == paper
    assert every(page, "svg .value")[0].value_of_css_property("stroke") == ink


def test_hostile_names_stay_text(show, refuted, hostile):
    page = show(refuted)
    assert not every(page, "script, img")
    assert hostile in every(page, ".places")[0].text
    assert [bool(every(side, ".marked")) for side in every(page, ".panes svg")] == [True, True]
    assert page.get_log("browser") == []
