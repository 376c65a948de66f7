"""The demo as a user runs it, and how it reads their text."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("tqdm")
corpus = pytest.importorskip("deltaformer_kernels._shared.demo.corpus")

EXAMPLES = Path(__file__).parents[1] / "examples"

FRENCH = (
    "Le matin, nous sommes allés à la rivière, où l'été passe très vite près des chênes.\n" * 40
)
RUSSIAN = "Утром мы пошли к реке и долго смотрели, как вода уносит жёлтые листья на юг.\n" * 40
JAPANESE = "朝、私たちは川へ行って、水が黄色い葉を南へ運ぶのを長い間見ていました。\n" * 40


def run_demo(*args, device="cpu"):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else None
    command = [sys.executable, EXAMPLES / "demo.py", *args]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_loss_falls_and_follows_the_reference(device):
    demo = run_demo("--steps", "40" if device == "cpu" else "200", "--compare", device=device)
    assert demo.returncode == 0, demo.stderr
    assert ("CPU path" if device == "cpu" else "GPU kernels") in demo.stdout
    assert re.search("tokens a second.*through the cache:\n.{50}", demo.stdout, re.DOTALL)
    rows = re.findall(r"^ +\d+ +(\d\.\d+) +(\d\.\d+)$", demo.stdout, re.MULTILINE)
    ours, reference = ([float(loss) for loss in column] for column in zip(*rows, strict=True))
    assert len(ours) == 5
    assert ours[-1] < min(ours[0] - 0.3, 3.0)
    assert ours == pytest.approx(reference, rel=0.02)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((FRENCH, e) for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32")),
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "utf-16-be"),
        (JAPANESE, "shift_jis"),
    ],
    ids=lambda value: value[:9],
)
def test_encodings_and_line_ends(tmp_path, text, encoding):
    path = tmp_path / "text"
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert corpus.load_text(path)[0] == text.encode()
    assert corpus.load_text(path, encoding)[0] == text.encode()


def test_a_code_page_is_called_a_guess(tmp_path):
    """These bytes are also valid in cp1250, with other accents."""
    path = tmp_path / "text"
    path.write_bytes(FRENCH.encode("cp1252"))
    assert re.search("read as .*a guess.*--encoding", corpus.load_text(path)[1])
    assert corpus.load_text(path, "cp1252") == (FRENCH.encode(), f"{path}, read as cp1252")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b"", "is empty"), (b" \n" * 5000, "is empty"), (b"Hi", "too short")],
    ids=["missing", "empty", "blank", "short"],
)
def test_unusable_text_gets_one_line(tmp_path, content, message):
    path = tmp_path / "text"
    if content is not None:
        path.write_bytes(content)
    demo = run_demo("--text", path)
    assert demo.returncode == 1
    assert re.fullmatch(f"error: .*{message}.*\n", demo.stderr)


@pytest.mark.release
def test_the_shortest_text_trains(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(b"abcdefghij" * (corpus.MIN_BYTES // 10))
    demo = run_demo("--text", path)
    assert float(re.search(r"Held-out loss: (\S+)", demo.stdout)[1]) < 1
