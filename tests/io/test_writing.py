"""Results on the disk after a kill or an error."""

import errno
import os
import shutil

import pytest

import kpnn2_pyg as kp
from kpnn2_pyg.analysis.workflow import CHECKPOINT
from kpnn2_pyg.analysis.workflow.fitting import FILES, REPORT
from kpnn2_pyg.analysis.workflow.prediction import StoredPredictor
from kpnn2_pyg.io.writing import check_writable, leftovers, replacing, replacing_file


def write_results(folder, text):
    with replacing(folder, first=REPORT, last=CHECKPOINT) as draft:
        for name in FILES:
            (draft / name).write_text(text)


def test_a_kill_after_any_move_leaves_no_mixture(tmp_path, monkeypatch):
    (folder := tmp_path / "out").mkdir()
    write_results(folder, "old")
    states, replace = [], os.replace

    def copied(*paths):
        """A copy of the folder is what a kill at this moment would leave."""
        replace(*paths)
        state = tmp_path / str(len(states))
        states.append(shutil.copytree(folder, state, ignore=shutil.ignore_patterns("lock")))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copied)
        write_results(folder, "new")
    assert len(states) == 2 * len(FILES)
    for state in states:
        found = {name: (state / name).read_text() for name in FILES if (state / name).exists()}
        assert len(set(found.values())) <= 1 and (REPORT in found or not found)
        if len(found) < len(FILES):
            with pytest.raises(kp.CheckpointError, match="incomplete"):
                StoredPredictor.find(state)
        write_results(state, "newer")
        assert sorted(os.listdir(state)) == sorted(FILES)


def test_only_abandoned_scratch_folders_are_cleared_and_only_after_success(tmp_path):
    (abandoned := tmp_path / ".kpnn2-pyg-1" / "old").mkdir(parents=True)
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path):
        raise KeyboardInterrupt
    assert abandoned.exists()
    with replacing(tmp_path) as running:
        (running / "slow").write_text("kept")
        write_results(tmp_path, "new")
        assert leftovers(tmp_path) == [running.parent]
    assert sorted(os.listdir(tmp_path)) == sorted([*FILES, "slow"])


def test_errors_from_the_disk_name_the_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space") as caught, replacing_file(tmp_path / "a.csv"):
        pass
    assert caught.value.filename == str(tmp_path.resolve() / "a.csv")
    with pytest.raises(OSError, match="No space") as caught:
        write_results(tmp_path, "new")
    assert caught.value.filename == str(tmp_path / REPORT) and not os.listdir(tmp_path)


def test_the_probe_for_a_writable_folder_tries_once(tmp_path, monkeypatch):
    attempts = []

    def refused(path, *_):
        attempts.append(path)
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(kp.Kpnn2Error, match="Permission denied"):
        patch.setattr(os, "open", refused)
        check_writable(tmp_path)
    assert len(attempts) == 1
