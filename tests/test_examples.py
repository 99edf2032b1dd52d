import importlib.util
import re

import pytest

from programs import ROOT, python

EXAMPLES = ROOT / "examples"
_spec = importlib.util.spec_from_file_location("ag_news", EXAMPLES / "ag_news.py")
ag_news = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(ag_news)

PLAIN = '"3","Café, shares","Up; then ""down"""\n"2","Cup","Two\nlines"\n'


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode(),
        ("Class Index,Title,Description\n" + PLAIN).encode("utf-8-sig"),
        PLAIN.replace('"\n', '"\r\n\r\n,,\r\n').encode("cp1252"),
        ("sep=;\nlabel;title;text\n" + PLAIN.replace('","', '";"')).encode(),
        PLAIN.replace('","', '"\t"').encode("utf-16"),
        PLAIN.replace('"3"', "3.0").replace('"2"', "2E+00").replace("é, ", "e\u0301,\xa0").encode(),
        ("Kind of news,Title,Description\n" + PLAIN).encode(),
        PLAIN.replace('","', '";"').replace('"3"', "3,0").encode(),
        ('"AG" text classes; a sample, 2004\nSaved by,me\n\nValues,,\nClass,Title,Text\n' + PLAIN).encode(),
        ("AG News,,\n# Saved: today, by me\n```csv\n" + PLAIN + "```\n").encode(),
        ("Class,Title,Story\n" + PLAIN.replace('\n"2"', "\nClass,Title,Story\nsports")).encode(),
        ',Description,Remarks,Title,label\n0,"Up; then ""down""",x,"Café, shares",3\n1,"Two\nlines",,Cup,2\n'.encode(),
    ],
)
def test_news_is_read_as_people_save_it(data, tmp_path):
    (tmp_path / "news.csv").write_bytes(data)
    assert ag_news.read(tmp_path / "news.csv") == [(2, 'Café, shares Up; then "down"'), (1, "Cup Two\nlines")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "5,a,b\n", "line 4: the class must be 1, 2, 3 or 4, not '5'"),
        ("0,a,b\n", "line 1: the class"),
        ("A title\n#N/A,a,b\n" + PLAIN, "line 2: the class must be 1, 2, 3 or 4, not '#N/A'"),
        ("A title\ntext,label\na,2.5\n", "line 3: the class must be 1, 2, 3 or 4, not '2.5'"),
        (PLAIN + "\n1,,\n", "line 5: there is a class but no text"),
        (PLAIN + '1,"a,b\n2,c,d\n', "line 4: .*quotation mark"),
        ("PK\3\4\0", "not a text file"),
        ("\n", "no rows"),
    ],
)
def test_bad_news_names_the_line_and_the_cause(text, message, tmp_path):
    (tmp_path / "news.csv").write_text(text, encoding="utf-8")
    with pytest.raises(ag_news.DataError, match=message):
        ag_news.read(tmp_path / "news.csv")


def test_text_classification_learns_and_resumes(tmp_path):
    topics = ["vote treaty", "goal match", "shares bank", "chip robot"]
    (tmp_path / "news.csv").write_text("".join(f"{i % 4 + 1},news,{topics[i % 4]}\n" for i in range(72)))
    script = [EXAMPLES / "text_classification.py", tmp_path / "news.csv", "--checkpoint", tmp_path / "saved.pt"]
    script += "--train-rows 64 --batch 8 --length 4 --width 16".split()
    python(*script, "--epochs", "1", "--device", "cpu")
    output = python(*script, "--epochs", "3").stdout
    assert output.startswith("Resuming after epoch 1\nepoch 2") and output.endswith("accuracy 100.0%\n")


def test_poincare_embeddings_improve():
    output = python(EXAMPLES / "poincare.py", *"--branching 2 --depth 3 --epochs 15 --batch 16".split()).stdout
    first, *_, last = map(float, re.findall(r"mean rank ([\d.]+)", output))
    assert last < first / 2


def test_every_system_is_solved():
    assert "3,000 of 3,000 systems are right" in python(EXAMPLES / "million_systems.py", "--systems", "3000").stdout
