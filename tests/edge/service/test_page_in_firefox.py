"""The camera page in Firefox, whose fake camera shows a colour that changes."""

import shutil

import pytest

from service_support import photos
from support import eventually, samples

webdriver = pytest.importorskip("selenium.webdriver")


@pytest.fixture(scope="module")
def firefox():
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    driver = shutil.which("geckodriver")
    if not (program and driver):
        pytest.skip("put firefox-esr and geckodriver on PATH")
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.add_argument("-headless")
    options.set_preference("media.navigator.streams.fake", True)
    options.set_preference("media.navigator.permission.disabled", True)
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as browser:
        browser.implicitly_wait(30)
        yield browser


@pytest.fixture
def page(firefox, member):
    firefox.get(member.post("page-link").json["link"])
    expect_text(firefox, "#toggle-camera", "Stop camera")
    yield firefox
    firefox.get("about:blank")


def find(page, selector):
    return page.find_element("css selector", selector)


def expect_text(page, selector, text):
    eventually(lambda: text in find(page, selector).text)


def press(page, name):
    button = page.find_element("xpath", f"//button[normalize-space()='{name}']")
    eventually(lambda: button.is_displayed() and button.is_enabled())
    button.click()


def add_class(page, name):
    find(page, "#class-name").send_keys(name, webdriver.Keys.ENTER)
    expect_text(page, ".card h3", name)


def test_a_recording_is_recognised_shared_and_undone(page, fleet):
    add_class(page, "screen")
    webdriver.ActionChains(page).click_and_hold(find(page, ".record")).perform()
    eventually(lambda: fleet[0].counts.held + fleet[0].counts.local > 1)
    webdriver.ActionChains(page).release().perform()
    expect_text(page, ".additions", "Undo")
    eventually(lambda: find(page, "#verdict").text in ("screen", "Not sure"))
    assert fleet[0].progress()["screen"].views == 1
    press(page, "Share it as it is")
    eventually(lambda: samples(fleet).get("screen"))
    press(page, "Undo")
    eventually(lambda: not samples(fleet).get("screen"))


def test_photos_are_kept_here_across_a_reload(page, member, fleet, tmp_path):
    files = [tmp_path / f"{number}.png" for number in range(8)]
    for file, photo in zip(files, photos("cat"), strict=True):
        file.write_bytes(photo)
    add_class(page, "cat")
    press(page, "Keep on this device")
    expect_text(page, ".sharing [aria-pressed=true]", "Keep on this device")
    find(page, ".card input[type=file]").send_keys("\n".join(map(str, files)))
    expect_text(page, ".card", "8 views from 8 images")
    page.refresh()
    expect_text(page, ".sharing [aria-pressed=true]", "Keep on this device")
    assert page.current_url == f"{member.url}/"
    assert (fleet[0].sync().local, samples(fleet)) == (8, {})
