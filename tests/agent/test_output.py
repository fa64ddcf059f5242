import os
import threading

from hypothesis import given, settings
from hypothesis import strategies as st

from trainflow.agent.job.output import Mask, Pump


def pumped(data, secrets=()):
    reader, writer = os.pipe()
    forwarded = []
    thread = threading.Thread(target=Pump(reader, [], "rank 0", Mask(secrets), forwarded.append).run)
    thread.start()
    with open(writer, "wb") as pipe:
        pipe.write(data)
    thread.join()
    return "".join(forwarded).replace("[rank 0] ", "")


@settings(max_examples=30)
@given(st.integers(65_500, 65_560) | st.integers(131_040, 131_100))
def test_a_secret_is_masked_wherever_a_long_line_is_cut(offset):
    text = pumped(b"x" * offset + b"top-secret-value" + b"x" * 70_000, ["top-secret-value"])
    assert text.replace("\n", "") == "x" * offset + "***" + "x" * 70_000


def test_each_line_of_a_secret_is_masked():
    assert pumped(b"key: first line\nsecond line\n", ["first line\nsecond line"]) == "key: ***\n***\n"


def test_bad_bytes_windows_line_ends_and_progress_bars_give_readable_lines():
    assert pumped(b"caf\xe9\r\n10%\r50%\r100%\nno newline") == "caf\ufffd\n100%\nno newline\n"
