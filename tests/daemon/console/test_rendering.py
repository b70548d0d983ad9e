"""How answers and views look in real Chromium: Markdown, hostile text, and a phone's screen."""

import pytest

pytestmark = pytest.mark.tier2

VIEWS = {
    "Models": ".model",
    "Live": ".worker",
    "Usage": "#usage table",
    "RoPE": "#rope figure",
    "Memory": "#memory figure",
}
AS_WRITTEN = [
    "x**2 + y**2 and 2*3*4 and (a+b)**2 - (c)**2",
    "Call __init__ on snake_case_name with f(*args, **kwargs), in src/*.py and lib/*.js",
    "def f(x):\n    if x:\n        return 1",
    "    return 2",
    "  two spaces\n  here",
    r"\(x^2\) in C:\Users\me, \\server and &amp; <b>",
    "[1]: main.py",
    "ls *.py *.js; rm -rf */*; x = a**b**c",
    "|a|b|\n|-|-|\n|`x|y`|kept|",
    "cc a.c \\\n  -o a",
]
CODE = 'def f():\n\treturn "<b>"  # a & b'
HOSTILE = f"""\
<script>window.hit = 1</script><img src=x onerror="window.hit = 1"><style>* {{ display: none }}</style>
[a](javascript:window.hit=1) [b](JaVaScRiPt:x) [c](data:text/html,x) [d](//example.invalid) [e](../slots)
![picture](https://example.invalid/p.png) [f](https://example.invalid/"onmouseover="window.hit=1)

# Title <b>x</b>
1. **bold** and *slanted*, `<i>` and snake_case_name
   - inner

| A | B |
|---|---|
| {"wide " * 60} | <td> |

```html
</code></pre><iframe src=x>{"x" * 300}
```
{"> " * 3000}deep
{"[*_`" * 3000}
"""
# The least contrast of any text on show, by WCAG's formula, and what is unnamed, too wide or too small to touch.
AUDIT = """() => {
  const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((each) => each / 255)
    .map((each) => (each <= 0.04045 ? each / 12.92 : ((each + 0.055) / 1.055) ** 2.4))
    .reduce((sum, each, index) => sum + each * [0.2126, 0.7152, 0.0722][index], 0);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour.startsWith("rgb(") ? colour : behind(node.parentElement);
  };
  const shown = [...document.querySelectorAll("body *")].filter((node) => node.checkVisibility());
  const ratios = shown.filter((node) => [...node.childNodes].some((each) => each.nodeType == 3 && each.data.trim()))
    .map((node) => [getComputedStyle(node).color, behind(node)].map((each) => luminance(each) + 0.05))
    .map((pair) => Math.max(...pair) / Math.min(...pair));
  const unnamed = shown.filter((node) => node.matches("input, select, textarea, button, [role=img]"))
    .filter((node) => !(node.labels?.length || node.ariaLabel || node.textContent.trim()));
  const sideways = [document.documentElement, ...document.querySelectorAll("main, #scroller, #settings, #sidebar")]
    .filter((node) => node.scrollWidth > node.clientWidth);
  const targets = "button, select, textarea, summary, nav a, label.check, input:not(.check *)";
  const small = shown.filter((node) => node.matches(targets))
    .filter((node) => Math.min(node.offsetWidth, node.offsetHeight) < 44);
  return [Math.min(...ratios), [...unnamed, ...sideways, ...small].map((node) => node.outerHTML.slice(0, 80))];
}"""


def test_text_stays_as_written_and_code_is_highlighted_and_copied_over_plain_http(page, proxy):
    formatted = f"**Bold**, *slanted* and 中**文**字\n\n| A | B |\n|---|--:|\n| 1 | 2 |\n\n```python\n{CODE}\n```"
    proxy.deltas = [{"content": character} for character in "\n\n".join([*AS_WRITTEN, formatted])]
    page.ask("Show me")
    assert page.locator(".assistant .text :is(p, pre)").all_inner_texts() == [
        *AS_WRITTEN,
        "Bold, slanted and 中文字",
        CODE,
    ]
    page.shows(".text :is(strong, em)", ["Bold", "slanted", "文"])
    page.shows(".text :is(th, td)", ["A", "B", "1", "2"])
    page.shows("[data-scope=keyword]", ["def", "return"])
    assert page.evaluate("[isSecureContext, navigator.clipboard, crypto.subtle]") == [False, None, None]
    page.button("Copy the code").last.click()
    assert page.pasted() == CODE


def test_hostile_output_stays_text_and_every_view_fits_a_phone_in_light_and_dark(new_profile, proxy, scripted):
    page = new_profile(viewport={"width": 320, "height": 640}, has_touch=True, is_mobile=True).open(proxy.url)
    scripted.ask("/completion", {"prompt": "For the Usage view", "n_predict": 1})
    proxy.deltas = [{"reasoning_content": HOSTILE[:200]}]
    proxy.deltas += [{"content": HOSTILE[at : at + 997]} for at in range(0, len(HOSTILE), 997)]
    page.ask(HOSTILE[:200])
    nodes = page.locator("#messages :is(.text, .thinking p) *")
    allowed = "P A H3 OL UL LI STRONG EM CODE PRE DIV SPAN BUTTON TABLE THEAD TBODY TR TH TD BLOCKQUOTE"
    assert set(nodes.evaluate_all("all => all.map(node => node.tagName)")) == set(allowed.split())
    names = set(nodes.evaluate_all("all => all.flatMap(node => node.getAttributeNames())"))
    allowed = "href title target rel value tabindex class type aria-label data-focus data-scope"
    assert names == set(allowed.split())
    links = page.locator("#messages a").evaluate_all("all => all.map(node => [node.text, node.origin])")
    assert links == [["picture", "https://example.invalid"], ["f", "https://example.invalid"]]
    assert HOSTILE.split("\n")[0] in page.inner_text(".assistant .text") and page.evaluate("window.hit") is None

    def audit():
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            contrast, faults = page.evaluate(AUDIT)
            assert contrast >= 4.5 and not faults

    audit()
    page.button("Chats").tap()
    audit()
    page.button("Done").tap()
    page.button("Settings").tap()
    page.tap("#settings summary")
    audit()
    for view, sign in VIEWS.items():
        page.go_to(view)
        page.wait_for_selector(sign)
        audit()
