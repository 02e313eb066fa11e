"""Results are found by a member's ID, and the conclusion depends on them alone."""

import copy
from dataclasses import replace

import numpy as np

import fa_torch
from fa_torch.api import make_task
from fa_torch.config.study import read_study
from fa_torch.study.results import StackResult
from fa_torch.study.task import StudyResults

STUDY = {"task": "classification", "data": {"name": "wdbc"}, "threshold": "auto", "report": False}


def outcome(stack):
    while stack.progress < 1:
        stack.advance()
    return stack.outcome()


def trained(**changes):
    task = make_task(read_study(STUDY | {"validation": {"test_fraction": 0.2}} | changes))
    return task, [StackResult(own, outcome(task.build(own)), {}, "cpu", "exact") for own in task.plan(1)]


def test_a_task_that_never_scored_concludes_as_one_that_did(tmp_path):
    task, stacks = trained()
    results = StudyResults(0, task.score(stacks), stacks, tmp_path, lambda name, build: outcome(build()))
    summary = trained()[0].conclude(results).summary
    assert summary == task.conclude(results).summary and summary["threshold"] != 0.5


def test_a_members_result_has_the_same_id_in_a_larger_sweep():
    small, large = (task.member_results(own) for task, own in (trained(sweep={"fit.l2": v}) for v in ([1], [0.1, 1])))
    assert len(small) == 5 and len(large) == 10
    for member_id, result in small.items():
        np.testing.assert_allclose(large[member_id].valid_outputs, result.valid_outputs, atol=1e-6)


def test_a_predictor_averages_its_models(train, houses):
    model = fa_torch.load(train(frame=houses, data={"target": "price"}))
    shifted = copy.deepcopy(model.models[0])
    list(shifted.module.parameters())[-1].data += 10
    both = replace(model, models=[*model.models, shifted])
    np.testing.assert_allclose(both.predict(houses), model.predict(houses) + 5)
