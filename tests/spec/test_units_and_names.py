import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainflow.backends.attempt import job_name
from trainflow.spec.config import RunStamp, time_part
from trainflow.spec.keys.units import format_duration, format_size, parse_duration, parse_size


@given(st.integers(0, 400), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_every_spelling_of_a_duration_agrees(days, hours, minutes, seconds):
    total = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    spellings = [
        f"{days}-{hours}:{minutes:02}:{seconds:02}",
        f"{days * 24 + hours}:{minutes}:{seconds}",
        f"{days}d {hours}H{minutes}min {seconds} seconds",
    ]
    assert {parse_duration(text) for text in (*spellings, format_duration(total))} == {total}


@given(
    st.integers(1, 10**6),
    st.sampled_from("KMGT"),
    st.sampled_from(["", "i", "B", "b", "iB"]),
    st.sampled_from(["", " "]),
)
def test_every_spelling_of_a_size_agrees(number, unit, suffix, space):
    size = number << 10 * ("KMGT".index(unit) + 1)
    assert parse_size(f"{number}{space}{unit}{suffix}") == parse_size(format_size(size)) == size


@pytest.mark.parametrize("text", ["90", "12:00", "1h30", "-5m", "1 month", "1:99:00", ""])
def test_an_ambiguous_duration_is_refused(text):
    with pytest.raises(ValueError, match="not a clear duration"):
        parse_duration(text)


@given(st.text(min_size=1))
def test_any_model_name_gives_valid_kubernetes_names(model):
    longest_pod = f"{job_name(RunStamp.new(model).id, 9999)}-w-9999"
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", longest_pod)


def test_ids_are_unique_and_sort_by_time_across_models():
    first = RunStamp.new("zebra").id
    later = {RunStamp.new("aardvark").id for _ in range(1000)}
    assert len(later) == 1000
    assert time_part(first) < max(map(time_part, later))
