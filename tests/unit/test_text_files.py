"""Text files read the same however they were saved, and however short they are."""

import json

import pytest

from probe.interop.msprobe import files
from probe.utils.text_files import decode

UNICODE_FORMS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
WESTERN = [
    "",
    "{}",
    '{"steps":[[0],[5]],"include":["*"]}',
    'level = "op"\n',
    'include = ["*.Größe"]\n',
    "# café \u2013 “5 €”\nsteps: 4-6\n",
    "# -*- coding: koi8-r -*-\nsave: é\n",
    "name;step;min\nmodule.fc.weight;4;-1,5\n",
]
OTHER = ["# 学习率\nlevel: op\n", 'include = ["слой"]\n', '{"save":["😀"]}']


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", UNICODE_FORMS)
def test_every_form_of_unicode_is_read(encoding, mark):
    for text in [*WESTERN, *OTHER]:
        for line_end in ("\n", "\r\n", "\r"):
            assert decode((mark + text.replace("\n", line_end)).encode(encoding)) == text


@pytest.mark.parametrize("text", WESTERN)
def test_the_western_code_page_is_read(text):
    assert decode(text.replace("\n", "\r\n").encode("cp1252")) == text


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis"])
def test_a_comment_in_another_code_page_leaves_the_options_readable(encoding):
    comment, option = decode("# 学、率\nlevel: op".encode(encoding)).split("\n")
    assert comment.startswith("# ") and option == "level: op"
    assert comment.replace("\xad", "").isprintable()


def test_hard_spaces_and_end_of_file_marks_go():
    assert decode("level:\xa0op\n\x1a\0\0".encode()) == "level: op\n"


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", UNICODE_FORMS)
def test_a_dump_that_is_cut_inside_a_character_keeps_its_whole_entries(tmp_path, encoding, mark):
    whole = {"task": "statistics", "data": {"Module.Größe.层.forward.0": {"output": []}}}
    json_start = json.dumps(whole, ensure_ascii=False)[:-2] + ', "Module.'
    csv_start = "name,step\nGröße.层,4\nfc"
    for num_bytes in (1, 2, 3):
        cut = "😀".encode(encoding)[:num_bytes]
        (tmp_path / "dump.json").write_bytes((mark + json_start).encode(encoding) + cut)
        (tmp_path / "actv.csv").write_bytes((mark + csv_start).encode(encoding) + cut)
        damage = []
        assert files.read_json(tmp_path / "dump.json", damage) == whole
        assert files.read_csv(tmp_path / "actv.csv", damage, "step") == [{"name": "Größe.层", "step": "4"}]
        assert len(damage) == 2 and all("cut short" in message for message in damage)
