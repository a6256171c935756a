"""The camera page, in Chromium with a fake camera that shows a cat from every side."""

import contextlib
import io
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from fcil_edge import Device
from service_support import add_class, camera_browser, launch, photos, served, tab, write_video
from support import eventually, samples
from video_support import scene, teach


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    video = write_video(tmp_path_factory.mktemp("camera") / "cat.mjpeg", "cat")
    with camera_browser(video) as opened:
        yield opened


def link(client):
    return client.post("page-link").json["link"]


@pytest.fixture
def page(browser, member):
    with tab(browser, link(member)) as opened:
        expect(button(opened, "Stop camera")).to_be_visible()
        yield opened


def button(within, name):
    return within.get_by_role("button", name=re.compile(re.escape(name))).first


def choose(within, name, images):
    """Press the button `name`, and give these files to the dialog that it opens."""
    files = [
        {"name": f"photo-{n}.png", "mimeType": "image/png", "buffer": image}
        for n, image in enumerate(images)
    ]
    with getattr(within, "page", within).expect_file_chooser() as chooser:
        button(within, name).click()
    chooser.value.set_files(files)


def expect_sharing(card, choice):
    expect(card.locator(".sharing [aria-pressed=true]")).to_have_text(choice)


def answer_next_question(page, *, agree):
    """Returns a list that will hold the question."""
    asked = []

    def answer(dialog):
        asked.append(dialog.message)
        (dialog.accept if agree else dialog.dismiss)()

    page.once("dialog", answer)
    return asked


@contextlib.contextmanager
def paused_at_image(page, number):
    """In the block, the request for this image of a drop has been made and has not been sent."""
    routes = []

    def hold(route):
        routes.append(route)
        if len(routes) != number:
            route.continue_()

    def wait():
        eventually(lambda: page.wait_for_timeout(20) or len(routes) == number)

    page.route(re.compile(r"/v1/learn\?"), hold)
    yield wait
    routes[number - 1].continue_()


def test_a_hold_is_one_subject_which_one_click_shares_and_undo_takes_back(page, fleet):
    card = add_class(page, "cat")
    expect(button(card, "Hold to record")).to_be_focused()
    page.keyboard.down("Space")
    expect(card).to_contain_text(re.compile(r"1 view from ([6-9]|\d\d) images. Needs 4 more views"))
    page.keyboard.up("Space")
    expect(button(card, "Undo")).to_be_visible()
    expect(page.locator("#verdict")).to_have_text("cat")
    expect(card).to_contain_text("lets the fleet recognise this very thing")
    assert fleet[0].sync().shared == 0
    button(card, "Share it as it is").click()
    expect(card.locator(".state")).to_have_text("Shared")
    expect_sharing(card, "Share each view")
    fleet.sync()
    assert fleet[1].classes == ["cat"]
    button(card, "Undo").press("Enter")
    expect(card.locator(".state")).to_have_text("New")
    eventually(lambda: not samples(fleet).get("cat"))


def test_a_class_that_is_kept_here_stays_so_after_a_reload_and_a_move(page, fleet):
    cats, card, other = photos("cat", 20), add_class(page, "cat"), add_class(page, "lynx")
    choose(card, "Add photos", cats[:2])
    expect(card).to_contain_text("2 views from 2 images")
    button(card, "Keep on this device").click()
    choose(card, "Add photos", cats[2:8])
    expect(card).to_contain_text("8 views from 8 images")
    page.reload()
    expect_sharing(card, "Keep on this device")
    choose(card, "Add photos", cats[8:14])
    expect(card).to_contain_text("14 views from 14 images. Only this device knows it.")
    expect(card.get_by_role("button", name="Move", exact=True)).to_have_count(3)
    button(card, "Move").click()
    button(card, "lynx").click()
    expect(other).to_contain_text("6 views from 6 images")
    page.reload()
    expect_sharing(other, "Share averages")
    assert fleet[0].sync().shared == 0
    assert fleet.status().classes == {}


def test_keeping_a_class_here_holds_during_a_drop_and_for_a_move_list_that_is_open(page, fleet):
    card, other = add_class(page, "cat"), add_class(page, "dog")
    choose(other, "Add photos", photos("dog", 3))
    button(other, "Move").click()
    with paused_at_image(page, 7) as wait:
        choose(card, "Add photos", photos("cat", 14))
        wait()
        button(card, "Keep on this device").click()
        expect(card).to_contain_text("Nothing more of it is shared.")
    button(other, "cat").click()
    expect(card).to_contain_text("17 images")
    assert (fleet[0].sync().local, fleet.status().classes) == (17, {})


def test_a_drop_on_the_wrong_class_is_moved_whole_and_a_class_removed(page, fleet):
    cup, can = add_class(page, "cup"), add_class(page, "can")
    choose(cup, "Add photos", photos("cup", 9))
    expect(cup).to_contain_text("The fleet has learned from 9 views.")
    choose(cup, "Add photos", photos("can", 5))
    expect(cup).to_contain_text("The fleet has learned from 14 views.")
    button(cup, "Move").click()
    button(cup, "can").click()
    eventually(lambda: page.wait_for_timeout(20) or samples(fleet) == {"cup": 9, "can": 5})
    answer_next_question(page, agree=True)
    button(can, "Remove").click()
    expect(can).to_have_count(0)
    assert list(fleet[0].progress()) == ["cup"]


def test_a_mistyped_class_is_renamed_after_a_reload(page, fleet):
    choose(add_class(page, "dgo"), "Add photos", photos("dog", 5))
    card = page.get_by_role("region", name="dgo", exact=True)
    expect(card.locator(".state")).to_have_text("Shared")
    page.reload()
    for name in "Undo", "Move":
        expect(button(card, name)).to_be_visible()
    button(card, "Rename").click()
    page.keyboard.type("dog\n")
    expect(page.locator("h3")).to_have_text(["dog"])
    eventually(lambda: samples(fleet).get("dog") == 5 and not samples(fleet).get("dgo"))


def test_undo_asks_first_if_other_images_would_leave_the_fleet(page, fleet):
    cats, card = photos("cat", 5), add_class(page, "cat")
    choose(card, "Add photos", cats[:3])
    expect(button(card, "Undo")).to_be_visible()
    choose(card, "Add photos", cats[3:])
    expect(card.locator(".state")).to_have_text("Shared")
    asked = answer_next_question(page, agree=False)
    button(card, "Undo").click()
    eventually(lambda: page.wait_for_timeout(20) or asked)
    assert asked[0].startswith("3 other images would leave the fleet too")
    assert fleet[0].sync().shared == 5
    answer_next_question(page, agree=True)
    button(card, "Undo").click()
    expect(card).to_contain_text("2 images taken back. 3 other images left the fleet too")


def test_a_double_click_undoes_one_addition_and_a_repeated_drop_makes_none(page, fleet):
    cats, card = photos("cat", 4), add_class(page, "cat")
    for some, additions in (cats[:2], 1), (cats[2:], 2), (cats[2:], 2):
        choose(card, "Add photos", some)
        expect(card.get_by_role("button", name="Undo")).to_have_count(additions)
    expect(card).to_contain_text("2 images had been learned already.")
    button(card, "Undo").hover()
    page.mouse.down(), page.mouse.up()
    expect(card.get_by_role("button", name="Undo")).to_have_count(1)
    button(card, "Undo").hover()
    page.mouse.down(click_count=2), page.mouse.up(click_count=2)
    button(card, "Keep on this device").click()
    expect_sharing(card, "Keep on this device")
    assert fleet[0].progress()["cat"].images == 2


def test_a_class_that_is_removed_during_a_drop_stays_gone(page, fleet):
    card = add_class(page, "cat")
    with paused_at_image(page, 3) as wait:
        choose(card, "Add photos", photos("cat", 12))
        wait()
        answer_next_question(page, agree=True)
        button(card, "Remove").click()
    expect(card).to_have_count(0)
    page.reload()
    expect(page.locator("#connection")).to_have_text("Connected")
    assert (fleet[0].sync().shared, fleet[0].progress()) == (0, {})


def test_a_dropped_folder_is_learned(page, tmp_path):
    (tmp_path / "cats" / "more").mkdir(parents=True)
    for number, photo in enumerate(photos("cat", 6)):
        (tmp_path / "cats" / ("more" * (number % 2)) / f"{number}.png").write_bytes(photo)
    for name in ".DS_Store", "._0.png", "notes.txt":
        (tmp_path / "cats" / name).write_text("?")
    card = add_class(page, "cat")
    box, browser = card.bounding_box(), page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(tmp_path / "cats")], "dragOperationsMask": 1}
    for step in "dragEnter", "dragOver", "drop":
        place = {"x": box["x"] + 20, "y": box["y"] + 20}
        browser.send("Input.dispatchDragEvent", {"type": step, "data": data, **place})
    expect(card).to_contain_text("The fleet has learned from 6 views.")
    expect(card.locator(".message")).to_be_empty()


def test_a_proxys_own_answer_is_named_and_all_that_was_not_learned_is_counted(page):
    card = add_class(page, "cat")
    page.route(re.compile(r"/v1/learn\?"), lambda route: route.fulfill(status=502, body="<html>"))
    choose(card, "Add photos", photos("cat", 20))
    expect(card).to_contain_text(re.compile("20 images not learned. A proxy answered.*502"))


def test_a_muted_camera_is_explained_and_teaches_nothing(page, fleet):
    card = add_class(page, "cat")
    page.evaluate("""() => {
        const [track] = document.querySelector("video").srcObject.getVideoTracks();
        Object.defineProperty(track, "muted", { value: true });
        track.dispatchEvent(new Event("mute"));
    }""")
    expect(page.locator("#camera-note")).to_contain_text("The camera is muted")
    button(card, "Hold to record").click()
    expect(card).to_contain_text("The camera gives no picture.")
    assert fleet[0].additions() == []


def test_a_device_with_no_extractor_says_so(browser, state):
    with (
        Device(state) as device,
        served(device, state) as client,
        tab(browser, link(client)) as page,
    ):
        expect(page.locator("#obstacle")).to_contain_text(re.compile("no extractor.*--extractor"))


def test_undo_takes_back_only_what_that_drop_added(page, fleet):
    cats, (dog,) = photos("cat", 2), photos("dog", 1)
    fleet[0].learn([cats[0], dog], ["cat", "dog"])
    card = page.get_by_role("region", name="cat", exact=True)
    make_drop = """files => {
        const drop = new DataTransfer();
        for (const bytes of files) drop.items.add(new File([new Uint8Array(bytes)], "a.png"));
        return drop;
    }"""
    drop = page.evaluate_handle(make_drop, [list(file) for file in (dog, *cats, b"text")])
    card.dispatch_event("drop", {"dataTransfer": drop})
    expect(card).to_contain_text(re.compile("2 images not learned.*a.png.*before as 'dog'"))
    expect(card).to_contain_text("1 image had been learned already.")
    button(card, "Undo").click()
    expect(card).to_contain_text("1 image taken back.")
    assert {name: own.images for name, own in fleet[0].progress().items()} == {"cat": 1, "dog": 1}


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_names_stay_text_and_fit_a_phone(browser, member, fleet, scheme):
    marked_up, long = "<img src=x onerror=alert(1)>", "w" * 200
    fleet[1].learn(photos("cat"), marked_up)
    fleet[0].learn(photos("dog") + photos("owl"), [long] * 8 + ["__proto__"] * 8)
    fleet.sync()
    phone = {"viewport": {"width": 320, "height": 640}, "color_scheme": scheme}
    with tab(browser, link(member), **phone) as page:
        expect(page.locator("#verdict")).to_have_text(marked_up)
        expect(page.locator("#verdict-note")).to_have_text("Learned from other devices")
        button(page, marked_up).click()
        expect(page.locator("h3")).to_have_text([marked_up, "__proto__", long])
        expect(page.locator("video")).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(re.search(r"\d+", background)[0]) > 128) == (scheme == "light")


def test_the_outline_is_what_the_device_sees_and_it_can_be_moved(browser, client, alone, tmp_path):
    teach(alone, "cat", "owl", "dog")
    belt = np.hstack([scene(label) for label in ("cat", "owl", "dog")]).repeat(2, 0).repeat(2, 1)
    Image.fromarray(belt).save(file := io.BytesIO(), "JPEG", quality=95)
    (video := tmp_path / "belt.mjpeg").write_bytes(2 * file.getvalue())
    with launch(browser.browser_type, video) as other, tab(other, link(client)) as page:
        outline, best = page.locator("#outline"), page.locator("#scores bdi").first
        expect(page.locator("#region")).to_have_text("region=(0.333, 0, 0.667, 1)")
        expect(best).to_have_text("owl")
        outline.hover()
        page.mouse.down()
        page.mouse.move(0, 300)  # The picture is mirrored, so its left is the frame's right.
        page.mouse.up()
        expect(best).to_have_text("dog")
        page.reload()
        expect(page.locator("#region")).to_have_text("region=(0.667, 0, 1, 1)")
        assert outline.bounding_box() == pytest.approx(
            page.locator("video").bounding_box() | {"width": outline.bounding_box()["height"]},
            abs=1,
        )
        page.get_by_role("slider", name="Outline").fill("0.6")
        outline.press("ArrowDown")
        expect(page.locator("#region")).to_have_text("region=(0.733, 0.22, 0.933, 0.82)")


def test_a_refused_camera_is_explained_and_photos_still_work(browser, client):
    with tab(browser, link(client), permissions=[]) as page:
        expect(page.locator("#camera-note")).to_contain_text("The camera was refused.")
        expect(page.locator("#connection")).to_have_text("No fleet")
        card = add_class(page, "dog")
        button(card, "Hold to record").click()
        expect(card).to_contain_text("The camera gives no picture.")
        choose(card, "Add photos", photos("dog"))
        choose(page, "Try a photo", photos("dog", 1))
        expect(page.locator("#verdict")).to_have_text("dog")
        page.context.grant_permissions(["camera"])
        button(page, "Start camera").click()
        expect(page.locator("#verdict")).to_have_text("Not sure")


def test_a_missing_camera_is_explained(browser, client):
    with launch(browser.browser_type, None) as bare, tab(bare, link(client)) as page:
        expect(page.locator("#camera-note")).to_contain_text("No camera was found.")


def test_a_link_works_once_and_the_token_can_be_typed(browser, client):
    used = link(client)
    with tab(browser, used) as page:
        expect(page.get_by_label("Teach a class")).to_be_focused()
        assert page.url == f"{client.url}/"
    with tab(browser, used) as page:
        expect(page.get_by_role("alert").first).to_contain_text("That link has been used")
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_have_text("That token is not this device's.")
        page.keyboard.type(f" {client.token}\n")
        expect(page.get_by_label("Teach a class")).to_be_focused()


def test_it_says_when_the_fleet_or_the_device_is_away_and_recovers(browser, fleet):
    device = fleet[0], fleet.device_state(0)
    with contextlib.ExitStack() as first:
        client = first.enter_context(served(*device))
        with tab(browser, link(client)) as page:
            expect(page.locator("#connection")).to_have_text("Connected")
            first.close()
            expect(page.locator("#connection")).to_contain_text("does not answer")
            fleet.cut(0)
            with served(*device, listen=client.url.removeprefix("http://")):
                expect(page.locator("#connection")).to_have_text("Offline")
                card = add_class(page, "dog")
                choose(card, "Add photos", photos("dog", 5))
                expect(card.locator(".state")).to_have_text("Waiting")
                fleet.restore(0)
                button(page, "Sync now").click()
                expect(card.locator(".state")).to_have_text("Shared")


def test_a_removal_waits_for_the_fleet_and_a_failed_sync_clears(page, fleet):
    fleet.teach(0, "cat")
    fleet.cut(0)
    expect(page.locator("#connection")).to_have_text("Offline")
    answer_next_question(page, agree=True)
    button(page, "Remove").click()
    expect(page.locator("#withdrawing")).to_contain_text(re.compile("Waiting.*10 images", re.S))
    page.route(re.compile("timeout=10"), lambda r: r.continue_(url=r.request.url[:-1]), times=1)
    button(page, "Sync now").click()
    expect(page.locator("#sync-result")).to_have_attribute("data-tone", "bad")
    fleet.restore(0)
    fleet.sync()
    expect(page.locator("#sync-result")).to_be_empty()
    expect(page.locator("#withdrawing")).to_be_hidden()
