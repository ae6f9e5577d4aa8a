"""The page at /, in headless Chromium. LLAMAPY_TEST_SCREENSHOTS names a folder for pictures of it."""

import os
import re
import shutil
from pathlib import Path

import psutil
import pytest
from helpers import noise, user
from PIL import Image
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.ui import Select, WebDriverWait
from serving import Server, running
from starlette.applications import Starlette
from starlette.routing import Mount
from templates import EVERY, saying

from llamapy.server import create_app

pytestmark = pytest.mark.one_engine

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
CODE = "if a < b:\n    print('**<b>**')"
FORMATTED = (
    f"Use **this**, *with* `care`:\n\n1. One\n   - inner\n2. Two_and_a_half\n\n```python\n{CODE}\n```\nDone."
)
KEY = "sk-größe"


class Page:
    def __init__(self, browser, width):
        self.browser, self.width = browser, width

    def __getitem__(self, selector):
        return self.all(selector)[-1]

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def wait_for(self, selector, text=""):
        def is_shown(_browser):
            return self.browser.execute_script(
                "const found = [...document.querySelectorAll(arguments[0])].at(-1);"
                "return found?.checkVisibility() && found.textContent.includes(arguments[1])",
                selector,
                text,
            )

        WebDriverWait(self.browser, 60, 0.05).until(is_shown, f"{selector} never showed {text!r}")

    def type(self, *keys):
        """Into whatever has the focus."""
        self.browser.switch_to.active_element.send_keys(*keys)

    def open(self, url, model=None):
        self.browser.get(url)
        self.wait_for("#text")
        if model:
            self.choose(model)

    def choose(self, model):
        Select(self["#model"]).select_by_value(model)
        self["#text"].click()

    def ask(self, text):
        """Returns the length of the prompt that the model got."""
        n_replies = len(self.all("footer"))
        self["#text"].send_keys(text, Keys.ENTER)
        WebDriverWait(self.browser, 60, 0.05).until(lambda _: len(self.all("footer")) > n_replies)
        self.wait_for("footer", "were cached")
        return int(self["footer"].text.split()[-3])

    def wait_for_a_reply_to_begin(self):
        WebDriverWait(self.browser, 60, 0.05).until(lambda _: self.all(".text > *"))

    def is_in_view(self, selector):
        return self.browser.execute_script(
            "const box = arguments[0].getBoundingClientRect();"
            "return document.elementFromPoint(box.left + 2, box.top + box.height / 2) === arguments[0]",
            self[selector],
        )

    def is_red(self, selector):
        red, green = map(int, re.findall(r"\d+", self[selector].value_of_css_property("color"))[:2])
        return red > 1.5 * green

    def photograph(self, name):
        page = "document.documentElement"
        assert self.browser.execute_script(f"return {page}.scrollWidth <= {page}.clientWidth")
        if folder := os.environ.get("LLAMAPY_TEST_SCREENSHOTS"):
            self.browser.save_screenshot(str(Path(folder, f"{name}-{self.width}.png")))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program, driver, home = (
        shutil.which("chromium"),
        shutil.which("chromedriver"),
        tmp_path_factory.mktemp("home"),
    )
    if not (program and driver):
        pytest.skip("this needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in ("headless", "no-sandbox", "disable-gpu", "no-proxy-server", "disable-background-networking"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(driver, env={"HOME": str(home), "PATH": os.environ["PATH"]})
    with webdriver.Chrome(options, service) as browser:
        yield browser


@pytest.fixture(params=[900, 390])
def page(browser, request):
    size = {"width": request.param, "height": 700, "deviceScaleFactor": 1, "mobile": request.param < 500}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    yield (page := Page(browser, request.param))
    assert page["html"].get_property("scrollWidth") <= page.width
    messages = [entry["message"] for entry in browser.get_log("browser") if entry["source"] != "network"]
    used = browser.current_window_handle  # a tab keeps its chat
    browser.switch_to.new_window()
    fresh = browser.current_window_handle
    browser.switch_to.window(used), browser.close(), browser.switch_to.window(fresh)
    assert messages == []


@pytest.fixture(scope="module")
def server(tiny_file, seeing_files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    thinking = user("<i>Go.</i>"), f"<think>\nHm.\n</think>\n\n{MARKUP}"
    thinker = saying(folder / "thinker.gguf", EVERY["qwen3"], thinking, (user("Code. " * 19), FORMATTED))
    (folder / "broken.gguf").write_bytes(tiny_file().read_bytes())
    (folder / "server.toml").write_text(
        f'[models.endless]\nmodel = "{tiny_file()}"\ncontext_shift = true\n'
        "ignore_eos = true\nmax_tokens = 100000000\n"
        f'[models.short]\nmodel = "{tiny_file()}"\nignore_eos = true\nmax_tokens = 4\n'
        f'[models.seeing]\nmodel = "{seeing_files("gemma3")[0].parent}"\nmax_tokens = 4\n'
    )
    with Server(thinker.path, folder / "broken.gguf", "--config", folder / "server.toml") as server:
        (folder / "broken.gguf").write_bytes(b"")
        yield server


def test_a_chat_shows_thoughts_and_speed_and_markup_as_text(page, server):
    page.open(server.url, "thinker")
    page.type("<i>Go.</i>", Keys.ENTER)
    page.wait_for("footer", "were cached")
    assert (page[".user"].text, page["details div"].text, page[".text"].text) == ("<i>Go.</i>", "Hm.", MARKUP)
    assert not page.all("#chat img, #chat b, #chat i") and page.browser.title == "llamapy"
    page.wait_for("#models", "CPU: 2 layers")
    page.photograph("markup")


def test_escape_stops_a_reply(page, server):
    page.open(server.url, "endless")
    page.type("Go.", Keys.ENTER)
    page.wait_for_a_reply_to_begin()
    page.type(Keys.ESCAPE)
    page.wait_for("footer", "Stopped.")
    server.wait_until_at_rest()
    assert "model=endless status=499" in server.log and page["#send"].is_displayed()


def test_code_lists_and_emphasis(page, server):
    page.open(server.url, "thinker")
    page.ask("Code. " * 19)
    shown = [page[f".text {tag}"].text for tag in ("strong", "em", "p code", "ol ul li", "ol > li", "pre")]
    assert shown == ["this", "with", "care", "inner", "Two_and_a_half", CODE]
    assert "monospace" in page["pre code"].value_of_css_property("font-family") and not page.all("#chat b")
    page.photograph("code")
    page[".code button"].send_keys(Keys.ENTER)
    page.wait_for(".code button", "Copied")
    page["#text"].send_keys(Keys.CONTROL, "v")
    assert page["#text"].get_property("value") == CODE


def test_pictures_and_models_that_take_only_text(page, server, tmp_path):
    Image.fromarray(noise(width=900)).save(tmp_path / "noise.png")
    page.open(server.url, "short")
    page["#image"].send_keys(str(tmp_path / "noise.png"))
    page["#text"].send_keys("What?", Keys.ENTER)
    page.wait_for("#problem", "short takes only text. Choose seeing")
    assert page.is_in_view("#problem") and page.is_red("#problem") and not page.all("#chat article")
    page.photograph("refused")

    page.choose("seeing")
    text_only = server.openai.chat.completions.create(model="seeing", messages=user("What?")).usage
    assert page.ask("") > text_only.prompt_tokens and page[".user"].text == "What?"
    assert page[".user img"].get_property("naturalWidth") == 900

    page.choose("short")
    assert page.ask("And?") and page.is_in_view("#notice") and "without its pictures" in page["#notice"].text
    page.photograph("picture")


def test_the_chat_and_the_draft_are_kept_for_the_tab_and_a_cut_reply_is_marked(page, server):
    page.open(server.url, "short")
    first = page.ask("One.")
    page.type("Two.")
    for leave in (
        page.browser.refresh,
        lambda: (page.browser.get(f"{server.url}/health"), page.browser.back()),
    ):
        leave()
        page.wait_for("#text")
        assert (page[".user"].text, page["#text"].get_property("value")) == ("One.", "Two.")
        assert "Cut short at its limit" in page["footer"].text and page.is_red("footer")
    assert page["#model"].get_property("value") == "short" and page.ask("") > first + len("Two.")


def test_a_double_click_neither_stops_nor_sends(page, server):
    page.open(server.url, "endless")
    page.type("Go.")
    ActionChains(page.browser).double_click(page["#send"]).pause(0.6).perform()
    page.wait_for_a_reply_to_begin()
    assert page["#stop"].is_displayed()
    page["#text"].send_keys("A draft.")
    ActionChains(page.browser).click(page["#stop"]).pause(0.1).click().perform()
    page.wait_for("footer", "Stopped.")
    assert (len(page.all(".user")), page["#text"].get_property("value")) == (1, "A draft.")


def test_a_server_that_freezes_dies_and_comes_back(page, tiny_file):
    path, endless = tiny_file(n_ctx=2**14), ["--regex", "[a-z]{15000}"]
    with Server(f"m={path}", *endless) as server:
        page.open(server.url)
        page.type("Go.", Keys.ENTER)
        page.wait_for_a_reply_to_begin()
        psutil.Process(server.process.pid).suspend()
        page.wait_for("#status", "does not answer")
        assert page.is_in_view("#status") and page.is_red("#status") and not page.all("td.ready")
    page.wait_for("footer.problem", "Cut short")
    n_shown = len(page[".text"].text)
    with Server(f"m={path}", "-n", "1", "--port", server.http.base_url.port):
        assert n_shown < page.ask("On.") < n_shown + 80
        page.wait_for("td.ready")


def test_a_tenants_key_shows_its_own_names(page, path, tmp_path):
    tables = "[models.open]\n[models.acme]\napi_key = 'a'\n[models.globex]\napi_key = 'g'"
    (tmp_path / "server.toml").write_text(f"[defaults]\nmodel = '{path}'\n{tables}")
    with Server("--config", tmp_path / "server.toml") as server:
        page.open(server.url)
        assert page["#model"].text == "open"
        page["#key"].send_keys("a", Keys.ENTER)
        page.wait_for("#model", "acme")
        assert "globex" not in page.browser.page_source and not page["#key"].is_displayed()


def test_a_model_that_is_down(page, server):
    page.open(server.url, "broken")
    page.type("Go.", Keys.ENTER)
    page.wait_for("#problem", "broken cannot be loaded")
    page.wait_for("#status", "degraded")
    assert page["#text"].get_property("value") == "Go." and page.all("td.down")
    page.photograph("down")


def test_a_key_under_a_mount_path(page, smol_q8):
    app = Starlette(routes=[Mount("/llm", create_app(smol_q8.context(), name="smol", api_key=KEY))])
    with running(app) as url:
        page.browser.get(f"{url}/llm")
        page.wait_for("#key")
        page.type("wrong", Keys.ENTER)
        page.wait_for("#key-problem", "That key is wrong.")
        assert not page["main"].is_displayed()
        page.photograph("key")
        page["#key"].clear()
        page["#key"].send_keys(KEY, Keys.ENTER)
        page.wait_for("#text")
        page.type("What is the capital of France? Answer in one word.", Keys.ENTER)
        page.wait_for("footer", "were cached")
        assert page[".text"].text
        page.photograph("chat")
