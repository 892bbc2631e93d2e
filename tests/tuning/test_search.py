"""`lowprec tune` on planted backends, with a planted clock."""

import collections
import itertools
import json

import pytest
import torch

import lowprec
from lowprec.cli import main
from lowprec.tuning import search, trials
from tests.helpers.support import BF16
from tests.tuning import planted
from tests.tuning.planted import BEST, OWN, USUAL_COST, Priced, Tiled

TUNE = ("tune", "--device", "cpu", "--recipe", "fp8_w8a8", "--shape", "512x64", "--rows", "16")
pytestmark = pytest.mark.usefixtures("file")
quickly = pytest.mark.usefixtures("in_this_process")


def what_runs(rows=16):
    """The backend and the tile of a user's call, in a program that has just started."""
    lowprec.reload()
    w = lowprec.quantize(torch.randn(512, 64, dtype=BF16), "fp8_token")
    lowprec.linear(torch.randn(rows, 64, dtype=BF16), w, activations="fp8_token")
    return planted.runs[-1][:2]


def choices(file):
    return json.loads(file.read_text())["choices"]


@quickly
def test_it_walks_to_the_best_tile_which_calls_of_that_bucket_then_run(run, register, file):
    register("tiled", Tiled("tiled", planted.bowl))
    assert what_runs() == ("tiled", OWN)
    printed = run(*TUNE)
    assert "tiled width=128 depth=32" in printed and "2.00x" in printed and str(file) in printed
    assert [what_runs(rows) for rows in (9, 16, 17)] == [("tiled", BEST), ("tiled", BEST), ("tiled", OWN)]


@quickly
@pytest.mark.parametrize(
    ("cost", "winner"),
    [
        (lambda tile, rows: 0.9 * USUAL_COST, "other"),
        (lambda tile, rows: 0.99 * USUAL_COST, "usual"),
        (lambda tile, rows: USUAL_COST * (0.5 if rows == 16 else 1.02), "usual"),
    ],
    ids=["faster", "within the noise", "slower at the bucket's other end"],
)
def test_another_backend_wins_only_by_a_margin_and_if_it_loses_nowhere(run, register, cost, winner):
    register("other", Priced("other", cost))
    register("usual", Priced("usual"))
    run(*TUNE)
    assert what_runs()[0] == winner


@quickly
@pytest.mark.parametrize(("cost", "eagerly"), [(20, "usual"), (30, "usual"), (500, planted.SLOW_TO_LAUNCH)])
def test_a_winner_with_a_short_kernel_and_a_slower_launch_runs_only_under_cuda_graphs(
    run, register, environment, cost, eagerly
):
    register(planted.SLOW_TO_LAUNCH, Priced(planted.SLOW_TO_LAUNCH, lambda tile, rows: cost))
    register("usual", Priced("usual", lambda tile, rows: 2 * cost))
    assert ("under CUDA graphs" in run(*TUNE)) == (eagerly == "usual")
    assert what_runs()[0] == eagerly
    environment("LOWPREC_CUDA_GRAPHS", "1")
    assert what_runs()[0] == planted.SLOW_TO_LAUNCH


@quickly
@pytest.mark.parametrize(("cost", "under_graphs"), [(10, planted.SLOW_TO_LAUNCH), (30, "quick")])
def test_eager_calls_get_the_fastest_of_those_that_launch_as_soon(
    run, register, environment, file, cost, under_graphs
):
    register(planted.SLOW_TO_LAUNCH, Priced(planted.SLOW_TO_LAUNCH, lambda tile, rows: cost))
    register("quick", Priced("quick", lambda tile, rows: 20))
    register("usual", Priced("usual", lambda tile, rows: 40))
    for _ in range(2):
        assert "made 1 faster" in run(*TUNE)
    assert sorted(choice["backend"] for choice in choices(file)) == sorted({"quick", under_graphs})
    assert what_runs()[0] == "quick"
    environment("LOWPREC_CUDA_GRAPHS", "1")
    assert what_runs()[0] == under_graphs


def test_a_jump_in_the_hosts_speed_does_not_hide_a_slower_launch(monkeypatch):
    monkeypatch.setattr(trials, "host_microseconds", lambda call, count: call() * next(paces))
    for slow_turns in range(60):
        paces = itertools.chain([1.5] * slow_turns, itertools.repeat(1))
        times = trials.by_host_clock({"usual": lambda: 13, "slower": lambda: 15}, ())
        assert times["slower"] / times["usual"] == pytest.approx(15 / 13)


@pytest.mark.parametrize("side", ["block_m", "block_n"])
def test_a_larger_tile_with_k_split_further_is_one_step_away(side):
    Tile = collections.namedtuple("Tile", "block_m block_n split_k stages")
    tiles = [Tile(*each) for each in itertools.product((32, 64, 128), (32, 64, 128), (1, 2, 4), (2, 3, 4))]
    own = Tile(64, 64, 1, 3)
    # Itself, seven single steps, and the two trades.
    assert own._replace(split_k=2, **{side: 128}) in search.nearest(own, tiles)[:10]


@quickly
def test_a_candidate_that_was_lucky_once_does_not_win(run, register):
    # It runs twice to be checked, and then in its first race.
    costs = itertools.chain([1, 1, 1], itertools.repeat(USUAL_COST))
    register("lucky", Priced("lucky", lambda tile, rows: next(costs)))
    register("usual", Priced("usual"))
    run(*TUNE)
    assert what_runs()[0] == "usual"


@quickly
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda out: out * 1.02, "wrong, a row has a relative error of 0.02"),
        (planted.unwritten_column, "wrong, a row has a relative error of nan"),
        (planted.one_wrong_value, "wrong, 1 of 65536 values are far"),
        (planted.other_bits_each_time, "wrong, a second call gave other bits"),
        (planted.raises, "raised, RuntimeError: out of resources"),
    ],
)
def test_a_faulty_candidate_is_reported_and_the_fastest_sound_one_wins(run, register, file, fault, words):
    register("faulty", Priced("faulty", planted.fast, fault))
    register("sound", Priced("sound", lambda tile, rows: USUAL_COST / 2))
    register("usual", Priced("usual"))
    printed = run(*(word.replace("512x", "4096x") for word in TUNE))
    assert f"Dropped faulty for fp8_w8a8 4096x64, M=16: {words}" in printed
    assert [choice["backend"] for choice in choices(file)] == ["sound"]


@quickly
def test_a_candidate_that_fails_only_in_a_race_takes_no_other_with_it(run, register):
    faults = itertools.chain([lambda out: out] * 2, itertools.repeat(planted.raises))
    register("late", Priced("late", planted.fast, lambda out: next(faults)(out)))
    register("sound", Priced("sound", lambda tile, rows: USUAL_COST / 2))
    register("usual", Priced("usual"))
    assert "Dropped late" in run(*TUNE)
    assert what_runs()[0] == "sound"


@quickly
def test_a_wrong_usual_kernel_is_a_failure_and_is_not_tuned_around(register, capsys, file):
    register("sound", Priced("sound", planted.fast))
    register("usual", Priced("usual", fault=lambda out: -out))
    assert main(TUNE) == 1
    assert "Could not tune fp8_w8a8 512x64, M=16: wrong" in capsys.readouterr().out and not choices(file)


@quickly
def test_an_interrupted_run_keeps_what_it_has_found(register, capsys):
    def cost(tile, rows):
        if rows == 64 and tile != OWN:
            raise KeyboardInterrupt
        return planted.bowl(tile, rows)

    register("tiled", Tiled("tiled", cost))
    assert main([*TUNE, "--rows", "64"]) == 130
    assert "Interrupted." in capsys.readouterr().out
    assert planted.bowl(what_runs()[1], 16) < USUAL_COST


@quickly
def test_it_stops_when_its_time_is_up_and_a_second_run_goes_on_from_there(run, register, monkeypatch):
    register("tiled", Tiled("tiled", planted.bowl))
    # A second passes for each job.
    monkeypatch.setattr("lowprec.cli.tune._now", itertools.count().__next__)
    costs = []
    for _ in range(2):
        assert "Out of time" in run(*TUNE, "--minutes", "0.6")
        costs.append(planted.bowl(what_runs()[1], 16))
    assert USUAL_COST > costs[0] > costs[1]


@quickly
def test_a_second_run_keeps_other_problems_and_drops_a_winner_that_no_longer_wins(run, register, file):
    other = Priced("other", planted.fast)
    register("other", other)
    register("usual", Priced("usual"))
    run(*TUNE, "--rows", "64")
    other.cost = lambda tile, rows: 2 * USUAL_COST
    run(*TUNE)
    assert [what_runs(rows)[0] for rows in (16, 64)] == ["usual", "other"]


@quickly
def test_it_never_overwrites_a_file_that_it_cannot_use(fail, file):
    file.write_text('{"mine": 1}')
    assert "would be overwritten, but it is damaged" in fail(*TUNE)
    assert file.read_text() == '{"mine": 1}'


@pytest.mark.slow
def test_real_workers_outlive_a_crash_and_a_hang(run, tmp_path, monkeypatch):
    monkeypatch.setattr(lowprec.dispatch, "_table", lowprec.dispatch._table)
    module = tmp_path / "tuned_disasters.py"
    module.write_text("from tests.tuning import planted\nplanted.register_disasters()\n")
    printed = run(*TUNE, "--import", str(module), "--jobs", "1", "--timeout", "5")
    found = {
        line.split()[1]: line.split(": ")[1].partition(",")[0]
        for line in printed.splitlines()
        if "Dropped" in line
    }
    assert found == {"exits": "crashed", "hangs": "hung", "errs": "wrong"}
    assert what_runs()[0] == "sound"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--minutes", "0"], "--minutes"),
        (["--minutes", "nan"], "--minutes"),
        (["--recipe", "fp8"], "Unknown recipe"),
        (["--shape", "64"], "NxK"),
        (["--shape", "64x48", "--recipe", "mxfp4_w4a16"], "whole blocks"),
        (["--tensor-parallel", "2"], "needs a model"),
        (["./nowhere"], "not a folder"),
    ],
)
def test_bad_arguments_are_one_line(fail, arguments, cause):
    assert cause in fail("tune", *arguments)


def test_it_needs_a_gpu_and_a_place_for_its_file(fail, file, monkeypatch):
    with lowprec.override(lowprec_tuning="off"):
        assert "LOWPREC_TUNING is off" in fail(*TUNE)
    file.write_text("")
    with lowprec.override(lowprec_tuning=file / "below.json"):
        assert file.name in fail(*TUNE)
    monkeypatch.delitem(lowprec.tuning.trials.TIMERS, "cpu")
    assert "needs a GPU" in fail(*TUNE)


@pytest.mark.gpu
def test_on_a_gpu_it_times_real_kernels_and_none_is_wrong(run, environment, file):
    environment("LOWPREC_DISABLED_BACKENDS", "")
    lowprec.reload()
    printed = run("tune", "--recipe", "fp8_w8a16", "--shape", "2048x1024", "--rows", "64", "--minutes", "1")
    assert "Timed 1 of the 1 problems" in printed and "wrong" not in printed
