"""No template can take all time or memory."""

import json
import sys

import pytest

from tests.support.command import ENVIRONMENT
from tests.support.waiting import run_program

resource = pytest.importorskip("resource")

TEXT = "{% set text = 'x' * 400000 %}"
# 2^60 leaves, in 60 small tuples.
TREE = "{% set n = namespace(a=(), b=()) %}" + "{% set n.a = (n.a, n.a) %}{% set n.b = (n.b, n.b) %}" * 60


def forever(body):
    return "{% for i in range(99999) %}{% for j in range(99999) %}" + body + "{% endfor %}{% endfor %}"


def growing(start, step):
    return f"{{% set n = namespace(v={start}) %}}" + forever(f"{{% set n.v = {step} %}}")


HOSTILE = {
    "silent loops": forever(""),
    "printing loops": forever("x" * 1000),
    "loops over a variable": "{% set r = 'x' * 99999 %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
    "filtered loops": "{% set r = 'x' * 99999 %}{% for i in r %}{% for j in r if false %}{% endfor %}{% endfor %}",
    "recursive loop": "{% for i in [1, 2] recursive %}{{ loop([1, 2]) if loop.depth < 60 }}{% endfor %}",
    "endless macro": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "forking macro": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "forking blocks": "".join(
        f"{{% block b{n} %}}{{{{ self.b{n + 1}() }}}}{{{{ self.b{n + 1}() }}}}{{% endblock %}}" for n in range(60)
    ),
    "captured output": "{% set all %}" + forever("x" * 100000) + "{% endset %}",
    "repeated text": "{{ 'x' * 10000000000 }}",
    "repeated list": "{{ (10000000000 * [0])|length }}",
    "power": "{{ 9 ** (9 ** 12) }}",
    "folded while compiling": "{% autoescape 'x'|center(9000000000) ~ 'x' * 9000000000 %}{% endautoescape %}",
    "squaring": growing("3", "n.v * n.v"),
    "doubling by ~": growing("'x'", "n.v ~ n.v"),
    "doubling by +": growing("[0]", "n.v + n.v"),
    "doubling without a loop": "{% set v = 'x' %}" + "{% set v = v ~ v %}" * 60,
    "doubling by capture": "{% set v = 'x' %}" + "{% set v %}{{ v }}{{ v }}{% endset %}" * 60,
    "escaping": growing("'\\\\'", "n.v|tojson"),
    "hoarding copies": TEXT + growing("[]", "[n.v, text[1:]]"),
    "hoarding dicts": growing("[]", "[n.v" + ", {}" * 500 + "]"),
    "chained generators": growing("[1]", "n.v|select"),
    "printed tree": TREE + "{{ n }}",
    "compared tree": TREE + "{{ n.a == n.b }}",
    "tested tree": TREE + "{{ n.a is eq n.b }}",
    "hashed tree": TREE + "{{ {n.a: 1}|length }}",
    "tree as an index": TREE + "{{ {}[n.a] }}",
    "tree as an error": TREE + "{{ raise_exception(n.a) }}",
    "center": "{{ 'x'|center(9000000000) }}",
    "center by name": "{{ 'x'|center(width=9000000000) }}",
    "center through map": "{{ range(9999)|map('center', 900000)|list|length }}",
    "ljust": "{{ 'x'.ljust(9000000000) }}",
    "zfill of markup": "{{ ('x'|safe).zfill(9000000000) }}",
    "expandtabs": "{{ ('\t' * 99999).expandtabs(99999) }}",
    "to_bytes": "{{ (1).to_bytes(9000000000, 'big') }}",
    "join": TEXT + "{{ range(50000)|join(text) }}",
    "join of a generator": TEXT + "{{ range(9999)|map('string')|join(text) }}",
    "join as a method": TEXT + "{{ text.join(text) }}",
    "join of markup": TEXT + "{{ (text|safe).join(text) }}",
    "replace": TEXT + "{{ text|replace('x', text) }}",
    "replace by name": TEXT + "{{ text|replace(new=text, old='') }}",
    "replace as a method": TEXT + "{{ text.replace('', text, -1) }}",
    "translate": TEXT + "{{ text.translate({120: text}) }}",
    "format": "{{ '{:9000000000}'.format(1) }}",
    "format of markup": "{{ ('{:9000000000}'|safe).format(1) }}",
    "format with a built width": "{{ '{0:{1}{1}}'.format(1, '99999') }}",
    "format_map": TEXT + "{{ ('{a}' * 99999).format_map({'a': text}) }}",
    "printf": "{{ '%9000000000d' % 1 }}",
    "printf with a star": "{{ '%*d'|format(2000000000, 1) }}",
    "printf by name": TEXT + "{{ ('%(a)s' * 99999) % {'a': text} }}",
    "indent": "{{ ('x\n' * 99999)|indent(99999) }}",
    "wordwrap": TEXT + "{{ text|wordwrap(1, wrapstring=text) }}",
    "tojson": "{{ [[1]]|tojson(indent=9000000000) }}",
    "batch": "{{ [1]|batch(9000000000, 0)|list }}",
    "slice": "{{ [1]|slice(9000000000)|list }}",
    "round": "{{ 1|round(-9000000000) }}",
    "sum of lists": "{% set l = [[0]] * 25000 %}" + forever("{% set s = l|sum(start=[]) %}"),
    "sort by many keys": "{{ range(9999)|sort(attribute='real,' * 99999 ~ 'real') }}",
    "colliding keys": "{{ dict.fromkeys(range(0, 99999 * (2 ** 61 - 1), 2 ** 61 - 1))|length }}",
    "slow search": TEXT + "{{ text.rfind('xy' ~ text[:200000]) }}",
    "a refund": "{{ [-1e30]|map('_spend')|list }}" + forever(""),
    "long source": "x" * 5_000_000,
    "much code": "{{a}}" * 190_000,
    "names times branches": "".join(f"{{{{ a{n} if b{n} }}}}" for n in range(4000)),
    "deep code": "{{ " + "(" * 9999 + ")" * 9999 + " }}",
    "copied scopes": "".join(f"{{% set v{n} = 1 %}}{{% include 'x' %}}" for n in range(2000)),
}

# Each template gets a process of its own, and a thread in that, where signals would be of no use.
CHILD = """
import json, os, resource, sys
from concurrent.futures import ThreadPoolExecutor
from convert.chat import QUESTION, render

render("", {}, QUESTION)
for name, template in json.load(sys.stdin).items():
    if not os.fork():
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 400_000_000,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        error = ThreadPoolExecutor().submit(render, template, {}, QUESTION).exception()
        print(json.dumps([name, f"{type(error).__name__}: {error}"]), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_hostile_templates_are_refused_before_they_reach_a_cap():
    command = [sys.executable, "-c", CHILD]
    done = run_program(command, input=json.dumps(HOSTILE), env=ENVIRONMENT, capture_output=True, text=True)
    outcomes = dict(map(json.loads, done.stdout.splitlines()))
    refusals = ("ChatTemplateError: LimitError", "ChatTemplateError: RecursionError")
    assert {name: outcomes.get(name) for name in HOSTILE if not outcomes.get(name, "").startswith(refusals)} == {}
