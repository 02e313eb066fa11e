"""A member's ID follows from its own setting, seed and fold alone."""

import os
import subprocess
import sys

from fa_torch.api import make_task
from fa_torch.config.section import key
from fa_torch.config.study import Setting, read_study
from fa_torch.config.supervised import SupervisedConfig
from fa_torch.study.member import Member, member_ids

STUDY = {"task": "regression", "data": {"name": "lecture"}, "model": {"name": "mlp"}, "validation": {"folds": 2}}


def ids(**changes):
    return make_task(read_study(STUDY | changes)).member_ids


def test_each_setting_seed_and_fold_has_its_own_id_which_a_larger_study_keeps():
    larger = ids(sweep={"fit.lr": [0.1, 0.01, 0.001]}, seeds=2)
    assert len(set(larger)) == 12 and larger[4:6] == ids(fit={"lr": 0.01})
    assert not set(larger) & set(ids(validation={"folds": 3}) + ids(seed=1))


def test_keys_that_may_change_on_resuming_change_no_id():
    assert ids(device="cpu", engine="module", report=False, checkpoint_seconds=1, cluster={"jobs": 3}) == ids()


def test_a_new_key_changes_an_id_only_once_it_leaves_its_default():
    class Later(SupervisedConfig):
        novel: int = key(3, "A key of a later version.")

    config = read_study(STUDY).config
    configs = config, Later(**vars(config)), Later(**vars(config), novel=4)
    old, same, other = (member_ids([Setting({}, own)], [Member(0, 0, 1)]) for own in configs)
    assert old == same != other


def test_a_file_or_module_may_move_and_swept_ones_stay_apart(tmp_path):
    def of(**changes):
        settings = read_study({"task": "regression", "data": {"target": "y"}} | changes).settings
        return member_ids(settings, [Member(index, 0) for index in range(len(settings))])

    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "net.py").write_text("from torch.nn import Linear")
    factories = [f"{tmp_path / folder}/net:Linear" for folder in "ab"]
    assert of(model={"factory": factories[0]}) == of(model={"factory": factories[1]})
    assert of(data={"target": "y", "path": "a.csv"}) == of(data={"target": "y", "path": "b.csv"})
    assert len(set(of(sweep={"model.factory": factories, "data.path": ["a.csv", "b.csv"]}))) == 4


def test_another_process_finds_the_same_ids():
    code = (
        "from fa_torch.config.study import read_study; from fa_torch.study.member import member_ids;"
        f"print(*member_ids(read_study({STUDY}).settings, [(0, 0, 0), (0, 0, 1)]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert printed.split() == ids()
