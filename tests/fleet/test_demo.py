import os
import re

from playwright.sync_api import expect

from service_support import add_class, camera_browser, running, tab, write_video
from support import SCRIPTS


def test_a_class_taught_in_one_tab_is_recognised_in_the_other(tiny_file, tmp_path):
    command = [SCRIPTS / "fcil-fleet", "demo", "--extractor", tiny_file]
    with running(command, "Ctrl-C", env=os.environ | {"TMPDIR": str(tmp_path)}) as (demo, banner):
        first, second = re.findall(r"Device \w: +(\S+)", banner)
        with (
            camera_browser(write_video(tmp_path / "cat.mjpeg", "cat")) as browser,
            tab(browser, first) as teacher,
            tab(browser, second) as other,
        ):
            expect(other.locator("#verdict")).to_have_text("Nothing yet")
            expect(teacher.get_by_role("button", name="Stop camera")).to_be_visible()
            card = add_class(teacher, "cat")
            expect(card.get_by_role("button", name="Hold to record")).to_be_focused()
            teacher.keyboard.down("Space")
            expect(teacher.locator(".card")).to_contain_text(re.compile(r"from [3-9] images"))
            teacher.keyboard.up("Space")
            teacher.get_by_role("button", name="Share it as it is").click()
            expect(other.locator("#verdict")).to_have_text("cat")
            teacher.get_by_role("button", name="Hold to record").focus()
            teacher.keyboard.down("Space")
            expect(teacher.locator("#recording-badge")).to_be_visible()
            assert list(tmp_path.glob("fcil-*"))
            demo.terminate()  # While it is still recording.
            assert (demo.wait(30), demo.stdout.read()) == (0, "")
    assert not list(tmp_path.glob("fcil-*"))
