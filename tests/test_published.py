"""The examples that reproduce published figures, on small made-up files."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest


def load(name):
    spec = importlib.util.spec_from_file_location(name, Path(__file__).parents[1] / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def last_figures(capsys):
    return [float(x) for x in re.findall(r"@\d+ ([\d.]+)", capsys.readouterr().out.splitlines()[-1])]


def test_sasrec_learns_which_game_follows_which(tmp_path, capsys):
    sasrec, path = load("sasrec"), tmp_path / "reviews.txt"
    sasrec.BLOCKS, sasrec.LENGTH, sasrec.WIDTH = 1, 8, 16
    np.savetxt(path, [(user, (user + t) % 64) for user in range(512) for t in range(2 + user % 11)], "%d")
    sasrec.main(path, "kfac", epochs=20, table_scale=1.5, adam_rate=None)
    hits, ndcg = last_figures(capsys)
    assert hits > 0.9 and 0.6 < ndcg <= hits  # chance has 0.1 and 0.05


def test_sasrec_packs_the_end_of_each_history_into_one_row():
    sasrec = load("sasrec")
    sasrec.LENGTH = 4
    rows = sasrec.pack({7: np.arange(1, 8), 8: np.array([9, 8]), 9: np.array([5, 3, 1]), 6: np.array([2])})
    assert rows["user"].tolist() == [[8, 9, 9, 0], [7, 7, 7, 7]]
    assert rows["position"].tolist() == [[3, 2, 3, 0], [0, 1, 2, 3]]
    assert rows["game"].tolist() == [[9, 5, 3, 0], [3, 4, 5, 6]]
    assert rows["target"].tolist() == [[8, 3, 1, 0], [4, 5, 6, 7]]


@pytest.mark.parametrize("optimizer", ["kfac", "adam"])
def test_bpr_finds_the_places_of_a_users_town(optimizer, tmp_path, capsys):
    """A town has 30 places, so the top 20 hold all the test's only if the 20 known ones are left out."""
    gowalla, rng = load("gowalla"), np.random.default_rng(0)
    gowalla.BATCH, gowalla.WIDTH = 256, 16
    visits = np.array([30 * (user % 10) + rng.permutation(30) for user in range(128)])
    for name, places in {"train.txt": visits[:, :20], "test.txt": visits[:, 20:]}.items():
        np.savetxt(tmp_path / name, np.c_[np.arange(128), places], "%d")
    gowalla.main(tmp_path, optimizer, epochs=8, adam_rate=0.01, adam_penalty=0.01)
    assert last_figures(capsys)[0] > 0.9  # chance has 0.07


@pytest.mark.parametrize("name", ["sasrec", "gowalla"])
def test_a_missing_or_malformed_file_is_named(name, tmp_path):
    path = tmp_path / "train.txt"
    with pytest.raises(SystemExit, match=r"Cannot read .*train\.txt"):
        load(name).read(path)
    path.write_text("1 2\n1 x7\n")
    with pytest.raises(SystemExit, match=r"Cannot read .*train\.txt.*x7"):
        load(name).read(path)
