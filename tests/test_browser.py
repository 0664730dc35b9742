"The built site, in headless Chromium and Firefox on loopback. `make test-site` runs these tests."

import re
import shutil
import threading
from collections import Counter
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby
from posixpath import dirname
from urllib.parse import unquote, urljoin, urlsplit

import pytest
from bs4 import BeautifulSoup
from conftest import ROOT, generate_query_table, generate_sensor_table
from playwright.sync_api import expect
from reference import PUBLIC_OBJECTS, get_page_name
from selenium import webdriver

from reptile_nb import TableTasks, verdict
from reptile_nb.cli import main

pytestmark = pytest.mark.browser
SITE_DIRECTORY = ROOT / "_docs"
DESKTOP_WIDTH = 1280
PHONE_WIDTH = 375


def get_page_path(notebook_path):
    "Return the path, relative to the site, of the page built from `notebook_path`. nbdev drops a numeric prefix."
    path = notebook_path.relative_to(ROOT / "nbs").with_suffix(".html")
    return re.sub(r"/\d+_", "/", path.as_posix())


NOTEBOOK_PAGES = sorted(
    get_page_path(path) for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts
)
REFERENCE_PAGES = {name: f"reference/{get_page_name(name)}.html" for name in PUBLIC_OBJECTS}
PAGES = [*NOTEBOOK_PAGES, "reference/index.html", *REFERENCE_PAGES.values()]
BOOK_CHAPTERS = """
    index tasks/base tasks/sine plain_reptile
    train/network train/inner_loop train/meta_gradients train/outer_loop train/adaptation
    train/prototypes classifier
    prior/basis prior/deep_kernel prior/hierarchical prior/mixture prior/posterior prior/mixed_effects prior/target_transform
    prior/calibration prior/model learner/acquisition
    evaluation/metrics evaluation/cross_validation
    forecasting/features forecasting/forecaster
""".split()


def build_element_query(selector, condition):
    "Return JavaScript that lists an excerpt of each `element` that matches `selector` and satisfies `condition`."
    return (
        f"[...document.querySelectorAll('{selector}')].filter(element => {condition})"
        ".map(element => (element.textContent || element.outerHTML).slice(0, 80))"
    )


OVERFLOW_CONDITION = "element.scrollWidth > element.clientWidth + 1"
OVERFLOWING_CODE = build_element_query("main pre, main div.sourceCode, main .cell-output:has(pre)", OVERFLOW_CONDITION)
OVERFLOWING_FORMULAS = build_element_query("main math[display=block]", OVERFLOW_CONDITION)
BROKEN_IMAGES = build_element_query("img", "!element.naturalWidth")
IMAGES_WITHOUT_ALT_TEXT = build_element_query("main img", "!element.alt.trim()")
UNRENDERED_FORMULAS = build_element_query(
    "main math",
    "element.checkVisibility() && (!element.getBoundingClientRect().height || element.querySelector('merror'))",
)
LOAD_IN_IFRAME = """const [url, onLoad] = arguments;
const frame = Object.assign(document.createElement('iframe'), {src: url, onload: () => onLoad()});
Object.assign(frame, {width: 1280, height: 800});
document.body.replaceChildren(frame);"""


def write_fit_report(learner, path):
    verdict(learner, TableTasks(generate_sensor_table(), "sensor", "hour", "drift")).save(path)


def write_prediction_report(learner, path):
    learner.save(model_path := path.with_name("m.reptile"))
    generate_query_table(5)[0].to_csv(table_path := path.with_name("new.csv"), index=False)
    assert main(["predict", str(model_path), str(table_path), "--report", str(path), "--value", "12"]) == 0


@pytest.mark.parametrize("write_report", [write_fit_report, write_prediction_report])
def test_html_report_is_self_contained_and_fits_phone_width(browser, table_learner, tmp_path, write_report):
    path = tmp_path / "report.html"
    write_report(table_learner, path)
    page = browser.new_page(viewport={"width": 360, "height": 700})
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in requested_urls if not url.startswith("data:")] == [path.as_uri()]
    assert page.locator("img").count() == 5
    assert page.get_by_text("A task is one sensor.").is_visible()
    assert page.evaluate(BROKEN_IMAGES) == []
    assert page.evaluate(IMAGES_WITHOUT_ALT_TEXT) == []
    assert page.evaluate(build_element_query("html, div", OVERFLOW_CONDITION)) == []


class SilentRequestHandler(SimpleHTTPRequestHandler):
    "A static file handler that does not log requests."

    def log_message(self, *args):
        "Discard the log message."


@pytest.fixture(scope="module")
def site_url():
    "The base URL of a loopback server for the built site."
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SilentRequestHandler, directory=SITE_DIRECTORY)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@cache
def parse_page(name):
    "Return the parsed HTML of the page `name`."
    return BeautifulSoup((SITE_DIRECTORY / name).read_text("utf-8"), "html.parser")


@cache
def collect_anchors(name):
    "Return the element ids of the page `name`."
    return {element["id"] for element in parse_page(name).select("[id]")}


def is_valid_link(url):
    "Return whether `url` is external, or refers to a file of the site and to an anchor in that file."
    url_parts = urlsplit(url)
    if url_parts.scheme:
        return True
    target = SITE_DIRECTORY / unquote(url_parts.path.lstrip("/"))
    if target.is_dir():
        target /= "index.html"
    if not target.is_file() or target.suffix in (".ipynb", ".qmd"):
        return False
    if not url_parts.fragment:
        return True
    return unquote(url_parts.fragment) in collect_anchors(target.relative_to(SITE_DIRECTORY).as_posix())


def test_links_resolve_to_pages_and_anchors():
    urls = {
        urljoin(f"/{name}", link["href"])
        for name in PAGES
        for link in parse_page(name).select("a[href]:not([download])")
    }
    assert len(urls) > len(PAGES)
    assert sorted(url for url in urls if not is_valid_link(url)) == []


def find_rendering_errors(page):
    "Return the rendering errors of the open `page`, by category, at `DESKTOP_WIDTH` and at `PHONE_WIDTH`."
    errors = {
        "broken images": page.evaluate(BROKEN_IMAGES),
        "images without `#| fig-alt:`": page.evaluate(IMAGES_WITHOUT_ALT_TEXT),
        "code overflows at desktop width": page.evaluate(OVERFLOWING_CODE),
        "traceback": "Traceback (most recent call last)" in page.inner_text("main"),
        "page overflows at desktop width": page.evaluate("document.documentElement.scrollWidth") > DESKTOP_WIDTH,
    }
    page.set_viewport_size({"width": PHONE_WIDTH, "height": 700})
    errors["page overflows at phone width"] = page.evaluate("document.documentElement.scrollWidth") > PHONE_WIDTH + 1
    errors["formulas overflow at phone width"] = page.evaluate(OVERFLOWING_FORMULAS)

    page.evaluate("document.querySelectorAll('pre, code, math').forEach(element => element.remove())")
    errors["unrendered markup"] = re.findall(r".{0,30}(?:[$`]|\\[a-z]{2,}).{0,30}", page.inner_text("main"))
    errors["browser errors"] = page.faults.copy()
    return {category: details for category, details in errors.items() if details}


def test_pages_render_in_chromium(page, site_url):
    errors_by_page = {}
    for name in PAGES:
        page.faults.clear()
        page.set_viewport_size({"width": DESKTOP_WIDTH, "height": 900})
        assert page.goto(site_url + name).ok, name
        errors = find_rendering_errors(page)
        if errors:
            errors_by_page[name] = errors
    assert errors_by_page == {}


@pytest.fixture(scope="module")
def firefox():
    "A Selenium driver for headless Firefox that can reach only loopback."
    firefox_path = shutil.which("firefox-esr") or shutil.which("firefox")
    driver_path = shutil.which("geckodriver")
    assert firefox_path and driver_path, "these tests need Firefox and geckodriver on the PATH"
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.binary_location = firefox_path
    options.set_preference("network.proxy.type", 1)  # a nonexistent proxy, which only loopback requests bypass
    for name, value in {"http": "127.0.0.1", "ssl": "127.0.0.1", "http_port": 9, "ssl_port": 9}.items():
        options.set_preference(f"network.proxy.{name}", value)
    options.set_preference("widget.gtk.overlay-scrollbars.enabled", True)  # as on a phone
    with webdriver.Firefox(options, webdriver.FirefoxService(driver_path)) as driver:
        driver.set_window_size(1400, 1000)
        yield driver


def measure_longest_code_line(name):
    "Return the length of the longest line in the code blocks of the page `name`."
    lines = [line for block in parse_page(name).select("main pre") for line in block.text.splitlines()]
    return max(map(len, lines), default=0)


def assert_renders_in_firefox(firefox, site_url, name):
    "Check the page `name` at both widths. Firefox's window cannot be as narrow as a phone, so the page is in an iframe."
    queries_by_width = {
        DESKTOP_WIDTH: {"broken images": BROKEN_IMAGES, "code overflows": OVERFLOWING_CODE},
        PHONE_WIDTH: {"formulas overflow": OVERFLOWING_FORMULAS, "unrendered formulas": UNRENDERED_FORMULAS},
    }
    firefox.get(f"{site_url}images/")  # a small page of the same origin, to hold the iframe
    firefox.execute_async_script(LOAD_IN_IFRAME, site_url + name)
    for width, queries in queries_by_width.items():
        firefox.switch_to.default_content()
        firefox.execute_script("document.querySelector('iframe').width = arguments[0]", width)
        firefox.switch_to.frame(0)
        errors = {category: firefox.execute_script(f"return {query}") for category, query in queries.items()}
        assert not any(errors.values()), errors
        page_width = firefox.execute_script(
            "return document.querySelector('main') && document.documentElement.scrollWidth"
        )
        assert page_width <= width + 1


def test_pages_render_in_firefox(firefox, site_url, subtests):
    "Check every page with formulas, which Firefox lays out differently, and each directory's page with the widest code."
    pages_with_formulas = [name for name in PAGES if parse_page(name).select_one("main math")]
    pages_by_directory = groupby(sorted(PAGES, key=dirname), dirname)
    pages_with_widest_code = [max(names, key=measure_longest_code_line) for _, names in pages_by_directory]
    assert pages_with_formulas
    for name in sorted({*pages_with_formulas, *pages_with_widest_code}):
        with subtests.test(name):
            assert_renders_in_firefox(firefox, site_url, name)


@pytest.mark.parametrize("notebook_path", sorted(ROOT.glob("nbs/tutorials/*.ipynb")), ids=lambda path: path.stem)
def test_tutorial_download_matches_notebook(page, site_url, notebook_path):
    page.goto(site_url + get_page_path(notebook_path))
    with page.expect_download() as download:
        page.click("text=Download this notebook")
    assert download.value.path().read_bytes() == notebook_path.read_bytes()


def test_tutorial_links_lead_to_reference():
    urls = {link["href"] for link in parse_page("tutorials/table.html").select("main a[href]")}
    assert {"../reference/TableTasks.html", "../reference/verdict.html"} <= urls


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
@pytest.mark.parametrize("url", ["guide/cli.html#predict", "reference/Reptile.html#fit"])
def test_link_target_is_below_header(page, site_url, url, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.goto(site_url + url)
    page.wait_for_timeout(500)  # Quarto adjusts the layout 250 ms after loading
    target = page.locator(":target:not(section), section:target > h2").bounding_box()
    header_height = page.locator("#quarto-header").bounding_box()["height"]
    assert header_height <= target["y"] < header_height + 100


def test_page_titles_are_unique():
    assert len(set(map(str.lower, PAGES))) == len(PAGES), "two paths differ only in a numeric prefix or in case"
    titles = {name: parse_page(name).main.h1.text for name in PAGES}
    title_counts = Counter(titles.values())
    assert {name: title for name, title in titles.items() if title_counts[title] > 1} == {}
    assert [titles[name] for name in REFERENCE_PAGES.values()] == list(PUBLIC_OBJECTS)


def list_linked_pages(container, site_url):
    "Return the pages that the links in the locator `container` refer to, in order and relative to `site_url`."
    urls = container.locator("a[href]").evaluate_all("links => links.map(link => link.href)")
    return [(f"{url}index.html" if url.endswith("/") else url).removeprefix(site_url) for url in urls]


def test_sidebar_lists_every_page_once(page, site_url):
    page.goto(site_url + "guide/cli.html")
    assert sorted(list_linked_pages(page.locator("#quarto-sidebar"), site_url)) == sorted(PAGES)


def test_sidebar_lists_book_chapters_in_reading_order(page, site_url):
    page.goto(site_url + "guide/cli.html")
    book_section = page.locator("#quarto-sidebar .sidebar-item-section").filter(has_text=re.compile(r"^\s*Book\s"))
    assert list_linked_pages(book_section, site_url) == [f"api/{chapter}.html" for chapter in BOOK_CHAPTERS]


def search_site(page, site_url, query):
    "Type `query` in the site's search box, and return the locator of the results panel."
    page.goto(site_url)
    page.click("#quarto-search button")
    page.keyboard.insert_text(query)
    return page.locator(".aa-Panel")


def test_search_finds_source_page(page, site_url):
    results = search_site(page, site_url, "decimal comma")
    expect(results.locator("a[href*='api/tables/parsers.html']").first).to_be_visible()
    assert page.faults == []


@pytest.mark.parametrize(
    "query, expected_entry",
    [
        ("TableTasks", "TableTasks.html#title-block-header"),
        ("interval", "Fit.html#interval"),
        ("prediction interval", "Fit.html#interval"),
        ("crossing", "Fit.html#crossing"),
        ("batch_size", "Reptile.html#parameters"),
        ("outlier", "TableTasks.html#parameters"),
        ("RMSE", "Verdict-class.html#errors"),
        ("cross validation", "verdict.html#title-block-header"),
        ("cross-validation", "verdict.html#title-block-header"),
        ("learning rate", "Reptile.html#parameters"),
        ("learning-rate", "Reptile.html#parameters"),
    ],
)
def test_search_ranks_reference_entry_first(page, site_url, query, expected_entry):
    first_url = search_site(page, site_url, query).locator("a[href]").first.evaluate("link => link.href")
    url_without_query = re.sub(r"\?[^#]*", "", first_url)
    assert url_without_query == f"{site_url}reference/{expected_entry}"
    assert page.faults == []
