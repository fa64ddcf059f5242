"""A value reaches the program as exactly its text. Real bash is the judge."""

import os
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from trainflow.backends.attempt import Attempt
from trainflow.spec.templates.jinja import TemplateError
from trainflow.spec.templates.shell import render_script

ANY_TEXT = st.text(
    st.sampled_from(" \t\n'\"`$\\(){}[]*?!#;&|<>~=%-a1é") | st.characters(exclude_characters="\0", codec="utf-8")
)
PLACES = {
    "{{ v }}": "%s",
    "--flag={{ v }}": "--flag=%s",
    '"a {{ v }} b"': "a %s b",
    "'a {{ v }} b'": "a %s b",
    "$'a\\t{{ v }}'": "a\t%s",
    '"$(printf %s. {{ v }})"': "%s.",
    '"$(printf %s. "{{ v }}")"': "%s.",
    '"`printf %s. {{ v }}`"': "%s.",
    '"it\'s {{ v }}"': "it's %s",
    '"$EMPTY{{ v }}"': "%s",
    '"${EMPTY:-{{ v }}}."': "%s.",
    '"$(cat <<END\nit\'s {{ v }}.\nEND\n)"': "it's %s.",
}


def bash(script):
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        capture_output=True,
        check=True,
        env={"PATH": os.defpath, "EMPTY": ""},
    )
    return done.stdout.decode().split("\0")[:-1]


@given(ANY_TEXT)
@example("")
@example("plain")
@example("{{ v }}")
@example("$(touch pwned)")
@example("a\nEND\nb")
def test_any_text_arrives_intact_wherever_its_placeholder_stands(text):
    template = "# don't mind {{ v }}\nprintf '%s\\0' " + " ".join(PLACES)
    assert bash(render_script(template, {"v": text})) == [expected % text for expected in PLACES.values()]


def test_a_number_before_a_redirection_stays_an_argument():
    assert bash(render_script("printf '%s\\0' {{ n }}>&1", {"n": 2})) == ["2"]


def test_a_list_is_one_word_per_item():
    assert bash(render_script("printf '%s\\0' {{ v }} {{ v | join(',') }}", {"v": ["a b", "c"]})) == [
        "a b",
        "c",
        "a b,c",
    ]


def test_shell_syntax_passes_untouched():
    script = 'x=abc; echo ${#x} $VAR `date` "${y:-{a}}" {# run.sh'
    assert render_script(script + " {{ v }}", {"v": 1}) == script + " 1"


@pytest.mark.parametrize(
    "template",
    ["cat <<'END'\n{{ v }}\nEND", "echo $(( {{ v }} ))", "#!/usr/bin/python3\nprint('{{ v }}')", "echo \\{{ v }}"],
)
def test_text_is_refused_where_it_could_not_stay_text(template):
    with pytest.raises(TemplateError, match="pass it through 'env'"):
        render_script(template, {"v": "a[$(id)]"})


def test_a_list_command_has_no_shell_and_no_second_rendering(lab):
    params = {"text": "", "rate": 2e-5, "layers": [1, 2]}
    config = lab.resolve(
        given={"text": "{{ run.id }} $HOME"},
        params=params,
        command=["echo", "{{ params.text }}", "lr={{ params.rate }}", "{{ params.layers }}"],
    )
    assert Attempt(config).command(config.model.command).argv == ["echo", "{{ run.id }} $HOME", "lr=2e-5", "1", "2"]


@pytest.mark.parametrize(
    "template",
    [
        "[[ {{ v }} -gt 3 ]]",
        "cat <<END\n$(( {{ v }} ))\nEND",
        "echo ${s:{{ v }}}",
        "n={{ v }}; echo $((n))",
        'bash -lc "echo {{ v }}"',
        "eval echo {{ v }}",
    ],
)
def test_text_is_refused_where_the_shell_would_read_it_a_second_time(template):
    with pytest.raises(TemplateError, match="cannot be kept as text"):
        render_script(template, {"v": "a[$(touch pwned)]"})
    assert "7" in render_script(template, {"v": 7})


def test_the_script_of_a_listed_shell_keeps_values_as_text(lab):
    config = lab.resolve(given={"v": "$(id); x"}, params={"v": ""}, command=["bash", "-c", "printf %s {{ params.v }}"])
    assert subprocess.check_output(Attempt(config).command(config.model.command).argv) == b"$(id); x"
