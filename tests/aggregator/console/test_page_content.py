"""What the page shows, and that the commands which it gives do what they say."""

import shlex

import numpy as np
import pytest
from playwright.sync_api import expect

from fcil_aggregator.cli import main
from fcil_edge import Device
from fcil_fleet.testing.tiny import tiny_extractor, tiny_images

MARKUP = "<img src=x onerror=alert(1)>"


def run_shown(code):
    """Run the command that an element shows, as a shell would read it."""
    program, *words = shlex.split(code.text_content())
    assert program == "aggregator"
    main(words)


def close_task(host):
    host.operator.close_task()
    host.settle(30)


def names(page, section):
    return page.locator(f"#{section} td:first-child bdi")


def test_an_empty_fleet_says_what_to_do(tmp_path, tiny_file, serve, page, capsys):
    page.goto(serve(tmp_path / "my fleet", extractor=str(tiny_file)).operator.page())
    expect(page.locator("#summary")).to_contain_text("Not measured yet")
    expect(page.locator("#problems")).to_be_hidden()
    run_shown(page.locator("#next-steps code").first)
    with Device(tmp_path / "device", capsys.readouterr().out.strip(), name="porch") as device:
        device.learn(tiny_images("cat", 10, np.random.default_rng(0)), ["cat"] * 10)
        expect(page.locator("#next-steps")).to_be_hidden(timeout=30_000)
        expect(page.locator("#devices tbody tr")).to_contain_text(["porch"])
        expect(page.locator("#devices tbody tr")).to_contain_text(["online"])


def test_accuracy_its_trend_and_confusions(fleet, host, page):
    for wrong in 4, 16:
        for name, other in ("cat", "dog"), ("dog", "cat"):
            fleet.teach("a", name, 40 - wrong, guessed=name)
            fleet.teach("a", name, wrong, guessed=other)
        close_task(host)
    page.goto(host.operator.page())
    expect(page.locator("#summary .value")).to_contain_text(["60.0%", "Falling", "1"])
    expect(page.locator("#history title")).to_contain_text(["task 0: 90.0%", "task 1: 60.0%"])
    expect(page.locator("#confusions tbody tr").first).to_have_text("catdog40.0%")
    expect(page.locator("#problems code").first).to_contain_text("drop --task 1 --dry-run")
    expect(page.locator("#summary")).to_contain_text("With task 1. Task 2: not measured yet")


def test_a_copied_command_mends_a_dispute(fleet, host, page):
    fleet.teach("x", "dog", like="cat")
    close_task(host)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(host.operator.page())
    expect(page.locator("#problems")).to_contain_text("“dog” from x looks like “cat”")
    remedy = page.locator("#problems .remedy", has_text="If they are wrong")
    remedy.get_by_role("button").press("Enter")
    expect(remedy.get_by_role("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == remedy.locator("code").text_content()
    run_shown(remedy.locator("code"))
    expect(page.locator("#problems")).to_be_hidden()
    page.locator("#dropped .actions button").click()
    run_shown(page.locator("dialog code"))
    expect(page.locator("#dropped")).to_be_hidden()
    assert fleet.status().classes["dog"] == {"samples": 80}


def test_a_rollback_is_marked_as_restored(fleet, host, page):
    fleet.teach("a", "bird")
    close_task(host)
    fleet.operator.roll_back()
    page.goto(host.operator.page())
    in_force = page.locator("#heads tbody tr", has_text="in force")
    expect(in_force).to_contain_text("restored from 1")
    expect(in_force).not_to_contain_text("task")
    run_shown(page.locator("#problems code"))
    expect(page.locator("#summary")).to_contain_text("pinned")
    run_shown(page.locator("#problems code"))
    expect(page.locator("#problems")).to_contain_text("The head was rolled back")


def test_an_upgrade_shows_its_progress_and_the_quality_before(fleet, host, page, tmp_path):
    fleet.teach("a", "cat", guessed="cat")
    close_task(host)
    (tmp_path / "better.onnx").write_bytes(tiny_extractor(80))
    host.operator.upgrade(tmp_path / "better.onnx")
    page.goto(host.operator.page())
    card = page.locator("#summary > div", has_text="Upgrade")
    expect(card).to_contain_text("Before: 100.0%. After: not measured yet.")
    expect(card).to_contain_text(fleet.status().upgrade)


def test_users_text_stays_text_on_the_page_and_in_commands(fleet, host, page):
    odd = [MARKUP, '-it\'s "$(date)"', "__proto__", "constructor", "שלום!"]
    for name in odd:
        fleet.teach(MARKUP, name)
    close_task(host)
    fleet.operator.rename_class("dog", "<b>dog</b>")
    page.goto(host.operator.page())
    expect(names(page, "classes")).to_have_text(["cat", "<b>dog</b>", *odd])
    expect(page.locator("#devices")).to_contain_text(MARKUP)
    expect(page.locator("#log")).to_contain_text("<b>dog</b>")
    expect(page.locator("main img, main b")).to_have_count(0)
    assert names(page, "classes").last.evaluate("name => name.matches(':dir(rtl)')")
    page.locator("#classes tr", has_text="date").get_by_role("button").click()
    run_shown(page.locator("dialog .remedy", has_text="To leave its data out").locator("code"))
    assert [portion.class_name for portion in fleet.status().dropped] == [odd[1]]


def test_every_device_can_be_reached_by_keyboard(fleet, host, page):
    for number in range(226):
        fleet.sender(f"camera {number}")
    page.goto(host.operator.page())
    section, seen = page.locator("#devices"), []
    for first in range(1, 230, 20):
        expect(section.locator("nav")).to_contain_text(f"{first} to {min(first + 19, 229)} of 229")
        seen += names(page, "devices").all_text_contents()
        section.get_by_role("button", name="Next").press("Enter")
    assert len(set(seen)) == 229
    section.get_by_role("searchbox").fill("CAMERA 22")
    for _ in "ascending", "descending":
        section.get_by_role("button", name="Device").press("Enter")
    expected = [f"camera {number}" for number in (225, 224, 223, 222, 221, 220, 22)]
    expect(names(page, "devices")).to_have_text(expected)


def test_a_selection_and_the_focus_outlast_a_change_of_order(fleet, host, page):
    page.goto(host.operator.page())
    page.locator("#classes").get_by_role("button", name="Class").click()
    row = page.locator("#classes tr", has_text="dog")
    row.locator("bdi").select_text()
    row.get_by_role("button").focus()
    fleet.operator.rename_class("cat", "lynx")
    expect(names(page, "classes")).to_have_text(["dog", "lynx"])
    assert page.evaluate("getSelection().toString()") == "dog"
    expect(row.get_by_role("button")).to_be_focused()


def test_a_narrow_screen_keeps_names_on_one_line(fleet, host, page):
    fleet.teach("loading dock, north", "W" * 200)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(host.operator.page())
    assert page.locator("#devices").get_by_text("loading dock").bounding_box()["height"] < 25
    assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.fcil_fleet(1, epsilon=3)
def test_a_masked_fleet_shows_its_epsilon_and_what_waits(fcil_fleet, page):
    fcil_fleet.stop_helper()
    fcil_fleet.teach(0, "cat")
    page.goto(fcil_fleet.operator.page())
    expect(page.locator("#summary")).to_contain_text("ε = 3")
    expect(page.locator("#summary")).to_contain_text("10 views waiting for a batch")
    expect(page.locator("#problems")).to_contain_text("The helper cannot be reached")
    expect(page.locator("#history")).to_be_hidden()


@pytest.mark.fcil_fleet(3, privacy="masked")
def test_a_masked_fleet_says_what_a_new_class_lacks(fcil_fleet, page):
    for number in range(2):
        fcil_fleet.teach(number, "cat")
    page.goto(fcil_fleet.operator.page())
    expect(page.locator("#problems")).to_contain_text("“cat” is in no head until it fills a batch")
    expect(page.locator("#problems")).to_contain_text("Other devices that must teach it: 1.")
    fcil_fleet.teach(2, "cat")
    expect(page.locator("#problems")).to_be_hidden()


@pytest.mark.fcil_fleet(4)
def test_pasted_commands_mend_a_swap_of_two_tasks_and_keep_the_good_images(fcil_fleet, page):
    with fcil_fleet.task():
        for number in range(4):
            fcil_fleet.teach(number, "cat", "dog", count=30)
    for _ in range(2):
        with fcil_fleet.task():
            for label, shown in ("cat", "dog"), ("dog", "cat"):
                fcil_fleet[0].learn(fcil_fleet.images(shown, 20), label)
    found = fcil_fleet.operator.drop("device-0", "cat", dry_run=True)
    assert {portion.reason: portion.images for portion in found} == {"disputed": 40, "kept": 30}

    page.goto(fcil_fleet.operator.page())
    remedies = page.locator("#problems .remedy", has_text="If they are wrong")
    for left in 2, 1:
        expect(remedies).to_have_count(left)
        run_shown(remedies.first.locator("code"))
    expect(page.locator("#problems")).to_be_hidden()
    fcil_fleet.sync()
    assert fcil_fleet.status().classes == {name: {"samples": 120} for name in ("cat", "dog")}
    for name in "cat", "dog":
        held_out = fcil_fleet[3].predict_all(fcil_fleet.images(name, 20))
        assert {best.label for best in held_out} == {name}


def test_what_is_aged_out_blocked_or_unpaired_is_listed_with_its_command(fleet, serve, page):
    fleet.teach("b", "cat", 10)
    fleet.operator.close_task()
    fleet.operator.block_class("-old cola")
    (fleet.state.parent / "new.onnx").write_bytes(tiny_extractor(80))
    fleet.operator.upgrade(fleet.state.parent / "new.onnx")
    page.goto(serve(fleet.state, manual_tasks=True, max_age="0s").operator.page())
    expect(names(page, "unpaired")).to_have_text(["cat", "dog", "dog", "dog"])
    for section, before, after in ("expired", ["cat"] * 3, 2), ("blocked", ["-old cola"], 0):
        expect(names(page, section)).to_have_text(before)
        page.locator(f"#{section} tbody button").first.click()
        run_shown(page.locator("dialog code"))
        page.keyboard.press("Escape")
        expect(page.locator(f"#{section} tbody tr:visible")).to_have_count(after, timeout=30_000)
