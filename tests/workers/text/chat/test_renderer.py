import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from treadle.workers.protocol.errors import InputError
from treadle.workers.sandbox.parent import Sandbox
from treadle.workers.text.chat.template import RENDER_FUNCTION

FOREVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox(RENDER_FUNCTION, "the chat template", cpu_seconds=0.5)


def test_templates_have_the_extras_that_published_ones_use(sandbox):
    source = (
        "{% for x in xs %}{% generation %}{{ x | tojson }}{% endgeneration %}{% break %}{% endfor %}"
        "{% set seen = [] %}{% set _ = seen.append('[7]' | from_json) %}{{ seen }}{{ strftime_now('%%') }}"
    )
    assert sandbox.call(source, {"xs": [{"z": "é<", "a": None}, 2]}) == '{"z": "é<", "a": null}[[7]]%'


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('No system\nrole') }}", "refused these messages: No system role"),
        ("{{ ''.__class__.__mro__ }}", "SecurityError"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        (FOREVER, "more than 0.5 s"),
        ("{{ 9 ** (9 ** 9) }}", "more than 0.5 s"),
        ("{{ 'x'.ljust(10 ** 10) }}", "memory"),
        ("{% for a in range(99999) %}{{ 'x' * 9999 }}{% endfor %}", "characters"),
    ],
)
def test_a_template_that_goes_too_far_is_stopped_and_the_next_one_renders(sandbox, source, cause):
    with pytest.raises(InputError, match=cause):
        sandbox.call(source, {})
    assert sandbox.call("{{ a }}", {"a": 1}) == "1"


def test_each_thread_gets_its_own_answer_beside_a_runaway():
    sandbox = Sandbox(RENDER_FUNCTION, "the chat template", cpu_seconds=1)
    with ThreadPoolExecutor(4) as pool:
        runaway = pool.submit(sandbox.call, FOREVER, {})
        assert list(pool.map(lambda a: sandbox.call("{{ a }}", {"a": a}), range(40))) == [str(a) for a in range(40)]
        assert isinstance(runaway.exception(), InputError)


def test_the_child_ends_with_its_sandbox():
    before, sandbox = set(psutil.Process().children()), Sandbox(RENDER_FUNCTION, "")
    sandbox.call("", {})
    (child,) = set(psutil.Process().children()) - before
    del sandbox
    assert not child.is_running()


def test_the_child_ends_when_its_parent_dies_without_cleaning_up():
    code = f"from treadle.workers.sandbox.parent import *; s = Sandbox({RENDER_FUNCTION!r}, ''); s.call('', {{}})"
    code += "; import os; os._exit(0)"
    # The child inherits the pipe of standard error, which reaches its end only when both processes have gone.
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60).stderr == b""
