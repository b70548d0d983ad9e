"""What the console keeps in real Chromium: the list, export and import, migration, and storage that fails."""

import json
import re

import pytest

from tests.support.scripted import script
from tests.support.server import eventually

pytestmark = pytest.mark.tier2

# As the last release wrote them.
OLD_SETTINGS = {
    "values": {"system": "Be kind.", "top_k": "7", "seed": "", "probabilities": False},
    "order": ["temperature", "top_k"],
}
OLD_CHAT = [
    {"role": "user", "content": "Old question"},
    {"role": "assistant", "content": "Old answer", "reasoning": "Hm.", "ending": "Stopped"},
]


def test_conversations_outlast_their_tab_and_can_be_searched_renamed_and_deleted(page, profile, proxy, scripted):
    script(scripted, "A crème brûlée.", "Redone", "Oslo")
    page.ask("Name a pudding")
    page.button("Regenerate").click()
    page.wait_for_answer()
    page.button("New chat").click()
    page.ask("Name a city")
    page.close(run_before_unload=True)

    page = profile.open(proxy.url)
    page.shows_messages("Name a city", "Oslo")
    page.shows_titles("Name a city", "Name a pudding")
    page.fill("#search", "BRÛLÉE name")
    page.shows_titles("Name a pudding")
    page.click("#conversations .title")
    page.shows_messages("Name a pudding", "A crème brûlée.")  # the version that matched
    page.fill("#search", "")
    page.button("Rename this conversation").click()
    page.keyboard.type("<b>Sweets</b>\n")
    page.shows_titles("Name a city", "<b>Sweets</b>")

    page.button("Delete this conversation").dblclick()
    page.shows_titles("Name a city")
    page.button("Undo").click()
    page.reload()
    page.shows_titles("Name a city", "<b>Sweets</b>")
    assert "Redone" in page.stored()
    page.button("Delete this conversation").click()
    page.button("Dismiss").click()
    eventually(lambda: "Redone" not in page.stored())


def test_two_tabs_in_one_conversation_keep_each_others_messages(page, profile, proxy, scripted):
    script(scripted, "A", "B", "C")
    page.ask("One")
    eventually(lambda: '"A"' in page.stored())
    other = profile.open(proxy.url)
    other.ask("Two")
    page.shows_messages("One", "A", "Two", "B")
    page.ask("Three")
    other.reload()
    other.shows_messages("One", "A", "Two", "B", "Three", "C")


def test_an_export_is_imported_however_it_was_saved_and_a_bad_file_changes_nothing(page, new_profile, proxy, scripted):
    script(scripted, "Déjà vu", "Encore")
    page.ask("Café?\nTwo lines")
    page.check("[name=probabilities]")
    page.button("Regenerate").click()
    page.wait_for_answer()
    page.fill("#message", "A draft")
    exported = json.loads(page.export())
    [conversation] = exported["conversations"]

    def saved_as(name, **changes):
        content = exported | {"conversations": [conversation | {"id": name} | changes]}
        return json.dumps(content, indent=2, ensure_ascii=False).replace("\n", "\r\n")

    other = new_profile().open(proxy.url)
    encodings = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]
    for count, encoding in enumerate(encodings, 1):
        other.import_file(saved_as(encoding).encode(encoding), "export.json.txt")
        other.shows_titles(*["Café? Two lines"] * count)
    question = conversation["messages"][0]
    outcomes = {
        saved_as("utf-8"): "Imported 0 conversations. 1 was here already",
        saved_as("cut")[:-40]: "damaged or cut short",
        saved_as("loop", messages=[question | {"parentId": question["id"]}]): "out of order",
        saved_as("odd", messages=[question | {"parts": [{"type": "constructor"}]}]): "a message that cannot be read",
        json.dumps(exported | {"version": 2}): "another release",
        "[]": "not an export of this console",
    }
    for text, outcome in outcomes.items():
        other.import_file(text.encode())
        other.shows("#notices .notice:last-child p", re.compile(outcome))
    other.reload()
    again = {found["id"]: found for found in json.loads(other.export())["conversations"]}
    assert again == {encoding: conversation | {"id": encoding} for encoding in encodings}
    other.import_file(saved_as("named", title="My own title").encode())
    other.click(".title:has-text('My own title')")
    other.button("Delete", "#messages").first.click()
    other.shows("#conversations [aria-current] .title", "My own title")
    assert len(conversation["messages"]) == 3 and conversation["messages"][2]["logprobs"]


def test_the_last_releases_settings_and_conversation_are_taken_over(page, profile, proxy, scripted):
    store = """([storage, name, value]) =>
      window[storage].setItem(`treadle:/llm/:${name}`, JSON.stringify({ version: 1, value }))"""
    page.evaluate(store, ["localStorage", "settings", OLD_SETTINGS])
    page.evaluate(store, ["sessionStorage", "chat", OLD_CHAT])
    page.reload()
    page.shows_messages("Old question", "Old answer")
    page.reload()
    page.shows_titles("Old question")
    assert page.text_content(".thinking p") == "Hm." and page.inner_text(".facts") == "Stopped"

    script(scripted, "New answer")
    profile.open(proxy.url).ask("New question")
    [sent] = proxy.bodies()
    assert [message["content"] for message in sent["messages"]] == [
        "Be kind.",
        "Old question",
        "Old answer",
        "New question",
    ]
    assert (sent["top_k"], sent["samplers"]) == (7, ["temperature", "top_k"])


def test_with_storage_blocked_the_page_says_so_and_still_chats_and_exports(profile, proxy, scripted):
    profile.context.add_init_script("""for (const name of ["indexedDB", "localStorage", "sessionStorage"])
      Object.defineProperty(window, name, { get() { throw new DOMException("Denied", "SecurityError"); } });""")
    page = profile.open(proxy.url)
    assert "not letting the console save" in page.inner_text("#storage-warning")
    script(scripted, "Kept in memory")
    page.ask("Hello")
    assert b"Kept in memory" in page.export("#storage-warning")


def test_with_storage_full_the_page_says_so_and_saves_when_there_is_room_again(profile, scripted):
    devtools = profile.context.new_cdp_session(profile.context.new_page())
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": scripted.url, "quotaSize": 1})
    page = profile.open(f"{scripted.url}/")
    script(scripted, "Not lost")
    page.ask("Hello")
    page.shows("#storage-warning:visible p", re.compile("storage is full"))
    assert b"Not lost" in page.export("#storage-warning")
    page.reload()
    page.shows_messages("Hello", "Not lost")

    devtools.send("Storage.overrideQuotaForOrigin", {"origin": scripted.url})
    page.wait_for_selector("#storage-warning", state="hidden")
    assert page.evaluate("Object.keys(localStorage)") == [] and "Not lost" in page.stored()


def test_a_second_tab_cannot_write_over_an_answer_that_is_streaming(page, profile, proxy):
    other = profile.open(proxy.url)
    proxy.deltas, proxy.hangs = [], True
    page.send("Hello")
    other.click("#conversations .title")
    other.shows("#chat-error", "Another tab is answering in this conversation.")
    assert other.button("Delete", ".assistant").is_disabled()
    page.keyboard.press("Escape")
    other.shows("#chat-error", "")


def test_many_quick_deletions_can_all_be_undone(page):
    titles = ["e", "d", "c", "b", "a"]
    for title in reversed(titles):
        page.button("New chat").click()
        page.fill("#message", title)
    for left in range(1, 6):
        page.button("Delete this conversation").click()
        page.shows_titles(*titles[left:])
    for _ in titles:
        page.locator(".undo").first.click()
    page.shows_titles(*titles)


def test_a_conversation_that_cannot_be_read_is_not_exported_as_an_empty_one(page):
    for title in ("Old", "New"):
        page.button("New chat").click()
        page.fill("#message", title)
    page.reload()
    page.shows_titles("New", "Old")
    page.evaluate("() => { IDBDatabase.prototype.transaction = () => { throw new Error('closed'); }; }")
    assert [conversation["title"] for conversation in json.loads(page.export())["conversations"]] == ["New"]
    page.shows("#notices .problem p", re.compile("The export lacks 1 conversation"))


def test_an_undo_that_takes_back_later_text_can_itself_be_undone(page):
    page.fill("[name=system]", "First")
    page.button("Reset").click()
    page.fill("[name=system]", "Second")
    for expected in ("First", "Second"):
        page.button("Undo").click()
        assert page.input_value("[name=system]") == expected


def test_a_draft_outlasts_its_conversations_deletion_in_another_tab(page, profile, proxy, scripted):
    script(scripted, "A")
    page.ask("One")
    page.fill("#message", "My draft")
    eventually(lambda: "My draft" in page.stored())
    profile.open(proxy.url).button("Delete this conversation").click()
    page.shows("#notices p", "Another tab deleted “One”.")
    assert page.input_value("#message") == "My draft"
