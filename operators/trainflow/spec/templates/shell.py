"""Renders a template into a shell script in which every value stays text.

A value without special characters is written in place of its placeholder, which keeps plans readable. Any other
is assigned to a variable at the top and expanded in place. So even where this module misjudges the quoting around
a placeholder, the value is never read as code.
"""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from trainflow.spec.templates.jinja import TemplateError, pieces, words

_HARMLESS = re.compile(r"[\w./,:@%+-]+", re.ASCII)
_KEYWORDS = {"if", "then", "else", "elif", "fi", "for", "while", "until", "do", "done", "case", "esac", "time"}
_JOINS_PREVIOUS = re.compile(r"(\$\w*|\\|~|(?<!\$)\{[^\s}]*)\Z")
SHELL_SHEBANG = re.compile(r"#!.*\b(ba|da|z|k)?sh\b")
# Bash runs a command inside an array index wherever it does arithmetic, even on a variable that was quoted.
_INDEX_WITH_COMMAND = re.compile(r"\[.*(\$\(|`)", re.DOTALL)
_ARITHMETIC = re.compile(r"\(\(|\$\[|\s-(eq|ne|[gl][te])\s|\blet\s|\s-i\s+\w+=|\$\{\w+:[^-=+?]|\w\[")
_READ_AGAIN = re.compile(r"""(\b(ba|da|z)?sh\s+(-\w+\s+)*-\w*c\s+("[^"]*|'[^']*|)|(^|[;&|\n])\s*eval\s[^;&|\n]*)\Z""")
_HEREDOC = re.compile(r"<<-?[ \t]*(\\|['\"])?([\w.-]+)['\"]?")
_EXPANSIONS = {"bare": '"${%s}"', '"': "${%s}", "heredoc": "${%s}", "'": "'\"${%s}\"'", "$'": "'\"${%s}\"$'"}
_REFUSED = {
    "literal": "in a here-document with a quoted end marker",
    "((": "in arithmetic",
    "foreign": "in a script that is not for a shell",
    "again": "in a script for 'eval' or 'sh -c'",
    "escaped": "right after '\\' or '$'",
}


def render_script(template: str, context: Mapping[str, Any]) -> str:
    found = pieces(template, context)
    texts, values = found[::2], found[1::2]
    if not values:
        return str(texts[0])
    foreign = texts[0].startswith("#!") and not SHELL_SHEBANG.match(texts[0])
    contexts = ["foreign"] * len(values) if foreign else _quoting("\0".join(texts))
    does_arithmetic = _ARITHMETIC.search("\0".join(texts))
    variables: dict[str, str] = {}
    script = [texts[0]]
    recent = ""
    for value, enclosing, before, after in zip(values, contexts, texts, texts[1:], strict=False):
        recent = f"{recent}\0{before}"[-300:].lstrip("\0")
        quoting = "again" if enclosing != "#" and _READ_AGAIN.search(recent) else enclosing
        touches_syntax = _JOINS_PREVIOUS.search(before[-200:]) or after[:1] in ("<", ">")
        exposed = quoting in ("bare", '"', "heredoc") and touches_syntax
        spelled = []
        for word in words(value):
            risky = does_arithmetic and _INDEX_WITH_COMMAND.search(word)
            spelled.append(_spell(word, "((" if risky else quoting, bool(exposed), variables))
        script += [" ".join(spelled), after]
    body = "".join(script)
    shebang = body[: body.find("\n") + 1] if body.startswith("#!") else ""
    assignments = "".join(f"{name}={shlex.quote(word)}\n" for word, name in variables.items())
    return shebang + assignments + body[len(shebang) :]


def _spell(word: str, quoting: str, exposed: bool, variables: dict[str, str]) -> str:
    """`exposed` means that even a plain word would merge with the shell syntax beside it."""
    if "\0" in word:
        raise TemplateError("no program can be given a NUL character")
    harmless = re.fullmatch(r"-?\d+", word) if quoting == "((" else _HARMLESS.fullmatch(word) and word not in _KEYWORDS
    if harmless and not exposed and quoting != "escaped":
        return word
    if quoting in _REFUSED:
        raise TemplateError(f"{word[:40]!r} cannot be kept as text {_REFUSED[quoting]}; pass it through 'env'")
    if quoting == "#":
        return ""
    return _EXPANSIONS[quoting] % variables.setdefault(word, f"trainflow_{len(variables) + 1}")


def _quoting(script: str) -> list[str]:
    """The kind of quoting around each placeholder in `script`. A NUL marks a placeholder."""
    found: list[str] = []
    stack = ["("]
    waiting: list[tuple[str, bool]] = []
    position = 0
    while position < len(script):
        char, top, step = script[position], stack[-1], 1
        pair = script[position : position + 2]
        unquoted = top in ("(", "`")
        if char == "\0":
            found.append("bare" if unquoted else top)
        elif top == "#":
            if char == "\n":
                stack.pop()
                continue
        elif top != "'" and pair in ("\\\0", "$\0"):
            found.append("escaped")
            step = 2
        elif char == "\\" and top != "'":
            step = 2
        elif top in ("'", "$'"):
            if char == "'":
                stack.pop()
        elif (top, char) == ("((", "("):
            stack.append("((")
        elif (top, char) in (("((", ")"), ("`", "`"), ('"', '"')):
            stack.pop()
        elif script.startswith("$((", position) or (unquoted and pair == "(("):
            stack += ["((", "(("]
            step = 3 if char == "$" else 2
        elif pair == "$(":
            stack.append("(")
            step = 2
        elif char in '`"':
            stack.append(char)
        elif unquoted:
            if pair == "$'":
                stack.append(pair)
                step = 2
            elif char in "'(" or (char == "#" and (position == 0 or script[position - 1] in " \t\n;&|(")):
                stack.append(char)
            elif char == ")" and len(stack) > 1:
                stack.pop()
            elif script.startswith("<<<", position):
                step = 3
            elif heredoc := _HEREDOC.match(script, position):
                waiting.append((heredoc[2], bool(heredoc[1])))
                step = len(heredoc[0])
            elif char == "\n" and waiting:
                marker, literal = waiting.pop(0)
                end = re.compile(rf"\n\t*{re.escape(marker)}(?=\n|\Z)|\Z").search(script, position)
                assert end
                found += ["literal" if literal else "heredoc"] * script.count("\0", position, end.end())
                step = max(end.end() - position, 1)
        position += step
    return found
