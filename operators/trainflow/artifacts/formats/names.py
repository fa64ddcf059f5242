"""What the name of a save says. Names group files and tell a save's purpose; they never put saves in order."""

import posixpath
import re
from typing import Literal

Role = Literal["state", "best", "final", "export", "other"]
"""state: to resume from. best, final: called so. export: weights without a training state. other: probably data."""

SHARD = re.compile(r"-(\d+)-of-(\d+)")
RANK = re.compile(r"(?<!lora)(?<!lora[-_])(?<![emtp]p_)rank[-_=]?(\d+)")
TEMPORARY = re.compile(
    r"\.(tmp|temp|partial|incomplete|orbax-checkpoint-tmp)($|[-_.\d].*)|\.part$|^tmp-(?=checkpoint-)"
)

_NUMBER = r"[-_=.]?(\d+)(?!\d|\.\d)"
_STEP = re.compile(rf"(?<![a-z])(?:step|iter|iteration|update)s?{_NUMBER}")
_EPOCH = re.compile(rf"(?<![a-z])(?:epoch|ep)s?{_NUMBER}")
_BATCH = re.compile(rf"(?<![a-z])(?:batch|ba){_NUMBER}")
# Lightning's hpc_ckpt_N counts requeues.
_COUNT = re.compile(rf"(?<![a-z])(?<!hpc_)(?:checkpoint|ckpt|chkpt|snapshot){_NUMBER}")
_BARE = re.compile(r"(?:^|^model|[-_])(?<!size[-_])(?<!hpc_ckpt_)(\d+)$")
_SUFFIX = re.compile(r"(\.(pth|pt|ckpt)\.tar|\.weights\.(h5|json)|\.[a-z][a-z0-9]*)$")

_WEIGHTS = re.compile(r"model|weights|net(work)?(?![a-z])|adapter|policy")
_FOR_RESUMING = re.compile(r"checkpoint|ckpt|chkpt|snapshot|resume|(?<![a-z])(last|latest)")
_COMPANION = re.compile(
    r"(?<![a-z])(opt(im|imizers?)?|sched(ulers?)?|rng|scaler|sampler|(random|train\w*|extra)_states?)(?![a-z])"
)
_DATA = re.compile(
    r"(?<![a-z])(pred(iction)?s?|emb(ed|edding)?s?|feat(ure)?s|logits|samples?|buffer|replay|cached?|data(set|loader)?"
    r"|stats|metrics|history|losses|results?|outputs|labels|vocab|tokenizer|args|config|scores?)(?![a-z])(?![-_=]?\d*\.\d)"
)
_CONTAINER = re.compile(r"(saved_|model_)?(checkpoints?|ckpts?|models?|weights|saves?|outputs?|out|results|runs|logs)")
_ROLE_FOLDER = re.compile(
    r"((check|ck)\w*[-_])?(best|final|last|latest)([-_]?(model|checkpoint|ckpt|state|weights)s?)?"
)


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
    """For people to read: also a bare number at the end of the name."""
    named, bare = named_step(path), _BARE.search(stem(path))
    return int(bare[1]) if named is None and bare else named


def series(path: str) -> str | None:
    """Equal for paths that differ only in what they call steps or epochs; None if there is no such number."""
    text = original = path.lower()
    for pattern in _counters(text):
        text = pattern.sub(lambda match: match[0].removesuffix(match[1]) + "#", text)
    return None if text == original else text


def role(path: str) -> Role:
    text, parent = stem(path), posixpath.basename(posixpath.dirname(path)).lower()
    said = f"{text} {parent if _ROLE_FOLDER.fullmatch(parent) else ''}"
    if _DATA.search(text) and not (_WEIGHTS.search(text) or _FOR_RESUMING.search(text)):
        return "other"
    if re.search(r"(?<![a-z])best|(model|checkpoint|ckpt)best", said):
        return "best"
    if re.search(r"(?<![a-z])final", said):
        return "final"
    return "export" if re.search(r"(?<![a-z])ema(?![a-z])", text) else "state"


def is_for_resuming(path: str) -> bool:
    return bool(_FOR_RESUMING.search(stem(path)))


def speaks_of_training(path: str) -> bool:
    return named_step(path) is not None or is_for_resuming(path) or bool(_WEIGHTS.search(stem(path)))


def names_a_purpose(path: str) -> bool:
    return bool(re.search(r"(?<![a-z])(best|final|last|latest)", stem(path)))


def is_companion(path: str) -> bool:
    """An optimizer's state or the like, which is of no use without the weights."""
    text = stem(path)
    return bool(_COMPANION.search(text)) and not (_WEIGHTS.search(text) or _FOR_RESUMING.search(text))


def is_download(path: str) -> bool:
    return bool(re.search(r"pre-?trained|download|cache|(^|/)(hub|data(sets?)?)/", path.lower()))


def is_optimizer(path: str) -> bool:
    return "optim" in path.lower()


def is_container(folder: str) -> bool:
    """A folder that saves are put into, such as checkpoints/."""
    return bool(_CONTAINER.fullmatch(posixpath.basename(folder).lower()))
