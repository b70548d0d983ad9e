"""Chatting in real Chromium: answers, their versions, settings, the queue and the context."""

import math
import re

import pytest

from tests.support.scripted import prompts, script
from tests.support.server import TIMEOUT_SECONDS, eventually, free_port, serving

pytestmark = pytest.mark.tier2

ENDLESS = {"prompt": "one", "ignore_eos": True, "max_tokens": 30_000}
DISTANCE_FROM_END = "node => node.scrollHeight - node.scrollTop - node.clientHeight"


def test_a_guided_chat_with_an_order_and_probabilities_needs_only_the_keyboard(page, proxy, scripted):
    keys = page.keyboard
    for name, text in {"negative_prompt": "Be rude.", "max_tokens": "8", "seed": str(2**60 + 1)}.items():
        page.tab_to(f"[name={name}]")
        keys.insert_text(text)
    page.tab_to("[name=probabilities]")
    keys.press("Space")
    page.tab_to("[aria-label='Move top-k down']")
    keys.press("Enter")
    keys.press("Enter")
    page.tab_to("[data-name=top_n_sigma] [type=checkbox]")
    keys.press("Space")
    page.tab_to("#message", "Shift+Tab")
    keys.insert_text("Hello")
    keys.press("Enter")
    page.wait_for_answer()

    [sent] = proxy.bodies()
    assert sent["samplers"][:4] == ["penalties", "dry", "top_k", "top_a"]
    assert (sent["negative_prompt"], sent["cfg_scale"], sent["seed"]) == ("Be rude.", 1.5, str(2**60 + 1))
    assert "temperature" not in sent
    whole = sent | {"stream": False, "return_progress": False}
    entries = scripted.ask("/v1/chat/completions", whole)["choices"][0]["logprobs"]["content"]
    order = page.locator("#order label").all_inner_texts()

    page.reload()
    assert page.locator("#order label").all_inner_texts() == order  # The unticked sampler has kept its place.
    page.tab_to(".tokens", "Shift+Tab")
    keys.press("Home")
    shown = [float(percentage[:-1]) for percentage in page.locator(".alternatives li > :last-child").all_inner_texts()]
    expected = [100 * math.exp(entry["logprob"]) for entry in entries[0]["top_logprobs"]]
    assert shown[:5] == pytest.approx(expected, abs=0.06)

    page.tab_to("[data-focus=Regenerate]")
    keys.press("Enter")
    page.wait_for_answer()
    page.tab_to("[aria-label='Previous version']", "Shift+Tab")
    keys.press("Enter")
    page.shows(".versions", re.compile("1 / 2"))
    assert proxy.bodies()[1] == sent


def test_a_reload_during_an_answer_keeps_it_and_the_draft_and_it_can_be_continued(page, proxy, scripted):
    proxy.deltas, proxy.hangs = [{"reasoning_content": "Let me see."}, {"content": "Half an ans"}], True
    page.send("Hello")
    page.shows_messages("Hello", "Half an ans")
    page.fill("#message", "My next question")
    page.reload()
    page.shows_messages("Hello", "Half an ans")
    assert page.input_value("#message") == "My next question"

    script(scripted, "wer.")
    page.button("Continue").click()
    page.shows_messages("Hello", "Half an answer.")
    assert prompts(scripted)[-1].endswith("<think>Let me see.</think>Half an ans")


def test_reasoning_has_a_panel_and_a_character_is_shown_over_its_tokens(page, scripted):
    script(scripted, "<think>Two and two.</think>Four.", "好🙂")
    page.ask("Add them")
    page.shows_messages("Add them", "Four.")
    assert page.is_hidden(".thinking p")
    page.click(".thinking summary")
    assert page.inner_text(".thinking p") == "Two and two."

    page.check("[name=probabilities]")
    page.ask("Smile")
    assert page.locator(".tokens span").all_text_contents()[:2] == ["好", "🙂"]
    page.click(".tokens span:text('🙂')")
    page.shows(".alternatives .hint", [f"🙂: token {number} of 4" for number in range(1, 5)])
    assert "�" not in page.inner_text("#messages")


def test_regenerating_editing_and_deleting_destroy_nothing(page, proxy, scripted):
    script(scripted, "First", "Second", "More", "Other", "Last")
    page.ask("One")
    page.button("Regenerate").click()
    page.wait_for_answer()
    page.ask("Two")
    page.shows_messages("One", "Second", "Two", "More")
    page.button("Previous version").click()
    page.shows_messages("One", "First")
    page.button("Next version").click()
    page.shows_messages("One", "Second", "Two", "More")

    page.button("Edit").first.click()
    page.fill(".editor textarea", "Uno")
    page.reload()
    assert page.input_value(".editor textarea") == "Uno"
    page.button("Save and answer").click()
    page.shows_messages("Uno", "Other")
    page.wait_for_answer()
    page.button("Previous version").click()

    page.button("Edit").nth(1).click()
    page.fill(".editor textarea", "Mine")
    page.button("Save").click()
    page.shows_messages("One", "Mine", "Two", "More")
    page.button("Undo").click()
    page.button("Delete", "#messages").nth(2).click()
    page.shows_messages("One", "Second", "More")
    page.button("Undo").click()
    page.button("Delete", "#messages").nth(3).click()
    page.ask("Three")
    sent = [(message["role"], message["content"]) for message in proxy.bodies()[-1]["messages"]]
    assert sent == [("user", "One"), ("assistant", "Second"), ("user", "Two\nThree")]


def test_a_double_click_sends_once_scrolling_follows_and_escape_stops_from_anywhere(page, proxy):
    proxy.deltas, proxy.hangs = [{"content": "A line.\n\n" * 200}], True
    page.fill("#message", "Hello")
    page.dblclick("#send", delay=30)
    page.go_to("Models")
    page.wait_for_selector(".assistant .text p", state="attached")
    page.go_to("Chat")
    eventually(lambda: page.is_visible("#stop") and page.eval_on_selector("#scroller", DISTANCE_FROM_END) < 2)
    assert len(proxy.bodies()) == 1 and not proxy.left.is_set()

    page.focus("[name=seed]")
    page.keyboard.press("Escape")
    page.shows(".facts", "Stopped · tiny")
    assert proxy.left.wait(TIMEOUT_SECONDS)


def test_a_call_that_waits_shows_its_place_in_the_queue(page, scripted):
    with scripted.stream("/v1/completions", ENDLESS):
        with scripted.stream("/v1/completions", ENDLESS):
            script(scripted, "At last")
            page.send("Hello")
            page.shows(".waiting", "Waiting for a free slot. You are number 2 in the queue.")
        page.shows(".waiting", "Waiting for a free slot. You are number 1 in the queue.")
    page.shows_messages("Hello", "At last")


def test_a_full_context_leaves_out_the_oldest_turns_and_a_restart_brings_its_new_limit(profile, tiny_file):
    profile.expected_failures += ["400", "503", "ERR_CONNECTION"]
    flags = "-m", tiny_file, "--in-process", "-t", 1
    port = free_port()

    def ask(text):
        with page.expect_request("**/chat/completions") as request:
            page.ask(text)
        return [message["content"] for message in request.value.post_data_json["messages"]]

    with serving(*flags, "--request-ctx", 512, port=port) as server:
        page = profile.open(f"{server.url}/")
        page.fill("[name=system]", "Be brief.")
        page.fill("[name=max_tokens]", "3")
        questions = [str(number) * 100 for number in range(6)]
        sent = [ask(question) for question in questions][-1]
        assert sent[0] == "Be brief." and sent[-1] == questions[-1] and questions[0] not in sent
        assert re.match(r"The \d+ oldest messages were left out.* 512 tokens", page.inner_text(".left-out >> nth=-1"))
        page.ask("J" * 600)
        page.shows("#chat-error", re.compile("This message is too long.*holds 512"))

    with serving(*flags, "--request-ctx", 2048, port=port):
        page.shows("#context", re.compile("/ 2,048$"))
        sent = ask("Again")
        assert sent[1] == questions[0] and sent[-1] == "J" * 600 + "\nAgain"


def test_settings_of_two_tabs_both_hold_and_reset_and_presets_can_be_undone(page, profile, proxy):
    other = profile.open(proxy.url)
    page.fill("[name=system]", "Be brief.")
    other.fill("[name=temperature]", "0.3")
    page.reload()
    assert (page.input_value("[name=system]"), page.input_value("[name=temperature]")) == ("Be brief.", "0.3")

    page.fill("#preset-name", "Terse")
    page.button("Save as a preset").click()
    page.button("Reset").click()
    assert page.input_value("[name=system]") == ""
    page.button("Undo").click()
    assert page.input_value("[name=system]") == "Be brief."
    page.button("Reset").click()
    other.reload()
    other.select_option("#preset", "Terse")
    other.fill("[name=max_tokens]", "1")
    other.ask("Hello")
    assert proxy.bodies()[0]["temperature"] == 0.3 and proxy.bodies()[0]["messages"][0]["content"] == "Be brief."


def test_text_files_are_attached_or_pasted_and_others_are_refused(page, proxy, scripted):
    files = {"notes.txt": "naïve\r\n```\r\n".encode("utf-16"), "old.csv": "café €".encode("cp1252")}
    files |= {"photo.bin": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "huge.log": b"x" * (2**21 + 1)}
    chosen = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
    page.set_input_files("#attach-files", chosen)
    page.shows(
        ".notice.problem:visible p", re.compile("photo.bin was not attached. Only text files.* huge.log was not")
    )
    paste = """box => {
      const clipboardData = new DataTransfer();
      clipboardData.items.add(new File(["print(1)"], "a.py"));
      box.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    }"""
    page.eval_on_selector("#message", paste)
    names = ["notes.txt · 2 lines", "old.csv · 1 line", "a.py · 1 line"]
    page.shows("#attachments summary", names)
    page.reload()
    script(scripted, "Read.")
    page.ask("Sum up")
    page.shows(".user summary", names)
    assert proxy.bodies()[0]["messages"][0]["content"] == (
        "notes.txt:\n````\nnaïve\n```\n````\n\nold.csv:\n```\ncafé €\n```\n\na.py:\n```\nprint(1)\n```\n\nSum up"
    )
