import logging
import os
import subprocess
import sys
import unicodedata

import pytest

from skerry.terminal import command_line, one_line, printable, printed_warnings

BIDI_CLASSES = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def test_nothing_that_steers_a_terminal_is_left():
    left = set(printable("".join(map(chr, range(sys.maxunicode + 1)))))
    assert {c for c in left if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp")} == {"\t", "\n"}
    assert not {c for c in left if unicodedata.bidirectional(c) in BIDI_CLASSES or c in "\u061c\u200e\u200f"}


def test_ordinary_text_is_left_alone():
    text = "[red]naïve[/] :smile: 日本語 שלום 👩\u200d🔬\n\tC:\\new"
    assert printable(text) == text
    assert one_line("a\r\nb\tc\x1b[2J") == r"a\r\nb\tc\x1b[2J"


@pytest.mark.parametrize(
    "word", ["plain", "", "my runs/it's", "$(echo x) `y` * ~; z", "a\n'b' \"c\" \\ é\x1b[2J\u202e", "\udcff"]
)
def test_a_printed_command_gives_the_shell_the_same_words(word):
    line = command_line("printf", "%s|", word, "end")
    assert one_line(line) == line
    assert subprocess.check_output(["bash", "-c", line]) == os.fsencode(word) + b"|end|"


def test_a_warning_cannot_forge_another_message(capsys):
    with printed_warnings():
        logging.getLogger("skerry.any").warning("%s", "x\nerror: forged\x07")
    assert capsys.readouterr().err == "warning: x\n  error: forged\\x07\n"
