"""What the name of a save says. Names group files and tell a save's purpose; they never put saves in order."""

from __future__ import annotations

import itertools
import posixpath
import re
from typing import Literal

Role = Literal["state", "best", "final", "export", "other"]
"""state: to resume from. best, final: called so. export: weights without a training state. other: probably data."""

SHARD = re.compile(r"(?<!fold)-(\d+)-of-(\d+)")
RANK = re.compile(r"(?<!lora)(?<!lora[-_])(?<![emtp]p_)rank[-_=]?(\d+)")
TEMPORARY = re.compile(
    r"\.(tmp|orbax-checkpoint-tmp)($|[-_.\d].*)|\.(temp|part|partial|incomplete)$|^tmp-(?=checkpoint-)"
)

_NUMBER = r"[-_=.]?(\d+)(?!\d|\.\d)"
_STEP = re.compile(rf"(?<![a-z])(?:step|iter|iteration|update)s?{_NUMBER}")
_EPOCH = re.compile(rf"(?<![a-z])(?:epoch|ep)s?{_NUMBER}")
_BATCH = re.compile(rf"(?<![a-z])(?:batch|ba){_NUMBER}")
# Lightning's hpc_ckpt_N counts requeues.
_COUNT = re.compile(rf"(?<![a-z])(?<!hpc_)(?:checkpoint|ckpt|chkpt|snapshot){_NUMBER}")
_BARE = re.compile(r"(?:^|^model|[-_])(?<!size[-_])(?<!hpc_ckpt_)(\d+)$")
_SUFFIX = re.compile(r"(\.(pth|pt|ckpt)\.tar|\.weights\.(h5|json)|\.[a-z][a-z0-9]*)$")


def _words(choices: str) -> re.Pattern[str]:
    """Whole words, and not the label of a score, as in score_0.91."""
    return re.compile(rf"(?<![a-z])({choices})(?![a-z])(?![-_=]?\d*\.\d)")


_SMALL_WEIGHTS = re.compile(r"lora|adapter|learned_embeds")
_WEIGHTS = re.compile(rf"model|weights|net(work)?(?![a-z])|policy|{_SMALL_WEIGHTS.pattern}")
_FOR_RESUMING = re.compile(r"checkpoint|ckpt|chkpt|snapshot|resume|(?<![a-z])(last|latest)")
_NEVER_WEIGHTS = _words(r"opt(?![-_]\d+[mb])|optim(izers?)?|sched(ulers?)?|rng|scaler|sampler|random_states")
_MAYBE_WEIGHTS = _words(r"(train\w*|extra)_states?")
_REPORT = _words(r"pred(iction)?s?|prob(abilitie)?s|logits|samples?|stats|metrics|history|losses|results?|outputs")
_INPUT = _words(r"feat(ure)?s|activations|buffer|replay|cached?|data(set|loader)?|labels|vocab|tokenizer|args|config")
_MAYBE_DATA = _words(r"emb(ed|edding)?s?|scores?")
_NETWORK = _words(r"(net)?[gd]([-_][ab])?|gen(erator)?|disc(riminator)?|(en|de)coder|actor|critic|head|backbone")
_CONTAINER = re.compile(r"(saved_|model_)?(checkpoints?|ckpts?|models?|weights|saves?|outputs?|out|results|runs|logs)")
_ROLE_FOLDER = re.compile(
    r"((check|ck)\w*[-_])?(best|final|last|latest)([-_]?(model|checkpoint|ckpt|state|weights)s?)?"
)


def without_prefix(text: str, prefix: str) -> str:
    return text[len(prefix) :] if text.startswith(prefix) else text


def without_suffix(text: str, suffix: str) -> str:
    return text[: len(text) - len(suffix)] if text.endswith(suffix) else text


def stem(path: str) -> str:
    """The last part of a path, in lower case, without its suffix, rank and shard number."""
    name = _SUFFIX.sub("", TEMPORARY.sub("", posixpath.basename(path).lower()))
    return RANK.sub("", SHARD.sub("", name)).strip("-_.")


def numbers(path: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", stem(path))))


def masked(path: str) -> str:
    """Equal for paths that differ only in their numbers."""
    return re.sub(r"\d+(\.\d+)?", "#", path)


def _counters(text: str) -> tuple[re.Pattern[str], ...]:
    """A batch number is a position only beside an epoch; alone it is as likely a size."""
    return (_STEP, _BATCH, _EPOCH, _COUNT) if _EPOCH.search(text) else (_STEP, _COUNT)


def named_step(path: str) -> int | None:
    """A number that the name itself calls a step, an epoch or a checkpoint's."""
    text = stem(path)
    return next((int(match[1]) for pattern in _counters(text) if (match := pattern.search(text))), None)


def step(path: str) -> int | None:
    """The step to show to people. Unlike `named_step`, it may be a bare number at the end of the name."""
    named, bare = named_step(path), _BARE.search(stem(path))
    return int(bare[1]) if named is None and bare else named


def series(path: str) -> str | None:
    """Equal for paths that differ only in what they call steps or epochs; None if there is no such number."""
    text = original = path.lower()
    if re.search(r"epochs|steps=", posixpath.basename(text)):  # As in model_10epochs: a length, not a position.
        return None
    for pattern in _counters(text):
        text = pattern.sub(lambda match: without_suffix(match[0], match[1]) + "#", text)
    return None if text == original else text


def role(path: str) -> Role:
    text, parent = stem(path), posixpath.basename(posixpath.dirname(path)).lower()
    said = f"{text} {parent if _ROLE_FOLDER.fullmatch(parent) else ''}"
    if _says(text, _REPORT, _INPUT):
        return "other"
    if re.search(r"(?<![a-z])best|(model|checkpoint|ckpt)best", said):
        return "best"
    if re.search(r"(?<![a-z])final", said):
        return "final"
    if may_be_data(path):
        return "other"
    return "export" if re.search(r"(?<![a-z])ema(?![a-z])", text) else "state"


def _says(text: str, *words: re.Pattern[str]) -> bool:
    """Whether a name has one of the words, and none that makes it a model or a checkpoint."""
    return any(each.search(text) for each in words) and not (_WEIGHTS.search(text) or _FOR_RESUMING.search(text))


def may_be_data(path: str) -> bool:
    return _says(stem(path), _MAYBE_DATA)


def is_report(path: str) -> bool:
    """A file that describes a save, and is not needed to load it."""
    return path.endswith((".csv", ".tsv", ".jsonl", ".html", ".pdf")) or _says(stem(path), _REPORT)


def may_be_small(path: str) -> bool:
    """Weights that may be a hundred times smaller than a checkpoint, such as an adapter's."""
    return bool(_SMALL_WEIGHTS.search(stem(path)))


def without_network(path: str) -> str | None:
    """Equal for the parts of one model, such as best_encoder and best_decoder. None if it names no part."""
    text = stem(path)
    return plain_stem(_NETWORK.sub("", text)) if _NETWORK.search(text) else None


def plain_stem(text: str) -> str:
    return "_".join(word for word in re.findall(r"[a-z0-9]+", text) if word not in ("model", "net"))


def training_folder(path: str) -> str:
    """The folder of the training that made a save: without checkpoints/ and the like, or Lightning's epoch=1-val/."""
    folders = itertools.takewhile(lambda name: not name.startswith(("epoch=", "step=")), path.split("/")[:-1])
    return "/".join(name for name in folders if not (is_container(name) or _ROLE_FOLDER.fullmatch(name.lower())))


def scores(path: str) -> dict[str, float]:
    """Those that Lightning writes into a name, as in epoch=3-val_loss=0.25.ckpt."""
    return {key: float(value) for key, value in re.findall(r"-([A-Za-z][\w/]*)=(-?\d+\.\d+)", path)}


def is_for_resuming(path: str) -> bool:
    return bool(_FOR_RESUMING.search(stem(path)))


def suggests_training(path: str) -> bool:
    return named_step(path) is not None or is_for_resuming(path) or bool(_WEIGHTS.search(stem(path)))


def names_a_purpose(path: str) -> bool:
    return bool(re.search(r"(?<![a-z])(best|final|last|latest)", stem(path)))


def is_companion(path: str) -> bool:
    """An optimizer's state or the like, which belongs to the weights beside it."""
    return _says(stem(path), _NEVER_WEIGHTS, _MAYBE_WEIGHTS)


def is_never_weights(path: str) -> bool:
    """A companion that is of no use alone. A train_state.pt may hold everything."""
    return _says(stem(path), _NEVER_WEIGHTS)


def is_download(path: str) -> bool:
    signs = r"pre-?trained|download|cache|(^|/)(hub|data(sets?)?)/|^artifacts/|-[0-9a-f]{8}\.pth$"
    return bool(re.search(signs, path.lower()))


def is_optimizer(path: str) -> bool:
    return "optim" in path.lower()


def is_container(folder: str) -> bool:
    """A folder that saves are put into, such as checkpoints/."""
    return bool(_CONTAINER.fullmatch(posixpath.basename(folder).lower()))
