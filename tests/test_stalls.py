"""Real processes that freeze, die or lose their data: the run says so, saves what it can, and goes on exactly."""

import gc
import itertools
import multiprocessing
import os
import resource
import signal
import threading
import time
from functools import partial

import psutil
import pytest

from data import DataError, Stream
from data.sources import activity
from tests.support import jobs, toy
from training.run import saving, tensors
from training.run.checkpoints import list_checkpoints
from training.step import Stepper
from training.stopping import report

STALLED = 75
PATIENT, IMPATIENT = "train.stall_seconds=600", "train.stall_seconds=3"


@pytest.fixture(scope="module")
def expected(corpus, tmp_path_factory):
    """The losses of runs that nothing disturbed, by their number of processes."""
    folder = tmp_path_factory.mktemp("undisturbed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        return {
            ranks: jobs.losses(toy.train(folder / str(ranks), corpus / "shards", "train.parallel=fsdp", ranks=ranks))
            for ranks in (1, 2)
        }


class Trial:
    def __init__(self, folder, source, expected):
        self.folder, self.source, self.expected = folder, source, expected

    def start(self, ranks, before, *overrides):
        self.ranks, self.overrides = ranks, ["train.parallel=fsdp", *overrides]
        words = toy.arguments(self.folder, self.source, *self.overrides)
        return jobs.Job(self.folder.with_suffix(".logs"), words, ranks, before)

    def saved(self):
        return [int(path.name[5:]) for path in list_checkpoints(self.folder / "checkpoints")]

    def assert_goes_on_exactly(self):
        rows = toy.train(self.folder, self.source, *self.overrides, PATIENT, ranks=self.ranks)
        assert jobs.losses(rows) == self.expected[self.ranks]


@pytest.fixture
def trial(corpus, tmp_path, expected):
    return Trial(tmp_path / "run", corpus / "shards", expected)


def is_last_rank():
    return int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1


def at_step(number, action):
    """For `before`: the last rank does this as that step begins."""
    take_step = Stepper.step

    def step(self, current, batches):
        if current == number and is_last_rank():
            action()
        return take_step(self, current, batches)

    Stepper.step = step


def at_batch(number, action, method="batches"):
    """For `before`: the last rank does this when it asks for that micro-batch, counted from 0."""
    produce, count = getattr(Stream, method), itertools.count()

    def batches(self, *arguments):
        for batch in produce(self, *arguments):
            if next(count) == number and is_last_rank():
                action()
            yield batch

    setattr(Stream, method, batches)


def send(number):
    os.killpg(0, number)


def hang_in_a_library():
    time.sleep(1000)


def lose_the_server():
    raise DataError("the server gave no answer in 20 tries")


def kill_in_the_second_save():
    """For `before`: the last rank dies with part of its file written, by a save that runs beside training."""
    opened, write = [], tensors._ChecksummedFile.write

    def dying(self, data):
        if str(self.name).endswith(".distcp") and self not in opened:
            opened.append(self)
        if len(opened) == 2 and self.tell() > 2000 and is_last_rank():
            assert threading.current_thread() is not threading.main_thread()
            send(signal.SIGKILL)
        return write(self, data)

    tensors._ChecksummedFile.write = dying


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigkill_during_a_background_save_changes_no_loss(trial, ranks):
    trial.start(ranks, kill_in_the_second_save).wait([1, -signal.SIGKILL][-ranks:])
    assert trial.saved() == [2]
    assert any(trial.folder.glob("checkpoints/saving/*.distcp")) or ranks == 2  # a rank that lives cleans up
    trial.assert_goes_on_exactly()


def test_sigkill_of_one_rank_of_two_ends_the_other_and_changes_no_loss(trial):
    job = trial.start(2, partial(at_step, 4, partial(send, signal.SIGKILL)), "checkpoint.background=false")
    assert "lost contact with another process" in job.wait([1, -signal.SIGKILL])
    assert trial.saved() == [2]
    trial.assert_goes_on_exactly()


def test_a_rank_that_crashes_in_native_code_prints_where_it_was(trial):
    job = trial.start(2, partial(at_step, 2, partial(send, signal.SIGSEGV)))
    job.wait([1, -signal.SIGSEGV])
    printed = job.logs[1].read_text()
    assert "Segmentation fault" in printed and "in _take_step" in printed


def signal_during_a_slow_save():
    commit, signalled = saving._commit, threading.Event()

    def slow_commit(*arguments):
        assert signalled.wait(120)
        time.sleep(0.5)
        commit(*arguments)

    saving._commit = slow_commit
    at_step(3, lambda: send(signal.SIGTERM) or signalled.set())


def test_a_signal_waits_for_the_save_in_flight_and_then_saves_its_own_step(trial):
    trial.start(1, signal_during_a_slow_save).wait(128 + signal.SIGTERM)
    assert trial.saved() == [2, 3]
    trial.assert_goes_on_exactly()


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # the kernel refuses to write more to a file


def test_a_background_save_that_fails_on_one_rank_ends_all_with_one_message(trial):
    output = trial.start(2, partial(at_batch, 7, fill_the_disk), "train.steps=1000", "checkpoint.every=4").wait(1)
    assert output.count("error: could not save") == 2 and "File too large" in output and "Traceback" not in output
    assert os.listdir(trial.folder / "checkpoints") == []


def test_a_data_error_in_the_middle_of_a_step_saves_the_step_before_on_all_ranks(trial):
    output = trial.start(2, partial(at_batch, 7, lose_the_server), "checkpoint.every=0").wait(1)
    assert "on rank 1: the server gave no answer" in output and "Traceback" not in output
    assert trial.saved() == [3]
    trial.assert_goes_on_exactly()


def test_a_data_error_in_validation_saves_its_step_which_is_validated_on_resume(trial, corpus):
    validation = [f"data.val=[{corpus}/val.tar]", "eval.every=3", "eval.batch_size=4", "train.ema=0.9"]
    trial.start(1, partial(at_batch, 4, lose_the_server, "validation"), *validation, "checkpoint.every=0").wait(1)
    assert trial.saved() == [3]
    trial.assert_goes_on_exactly()
    assert [row["step"] for row in jobs.metrics(trial.folder) if "val/loss" in row] == [0, 3, 6]


def test_a_programming_error_in_the_data_keeps_its_traceback_and_step_0_is_not_saved(trial):
    output = trial.start(1, partial(at_batch, 1, partial(int, "x"))).wait(1)
    assert "Traceback" in output and "invalid literal" in output and trial.saved() == []


def hang_in_the_worker_after_a_while():
    examples, count = toy.Letters.examples, itertools.count()

    def hanging(self, *arguments, **options):
        if multiprocessing.current_process().daemon and is_last_rank() and next(count) >= 100:
            hang_in_a_library()
        return examples(self, *arguments, **options)

    toy.Letters.examples = hanging


def test_a_frozen_data_worker_is_reported_with_its_stack_and_the_last_step_is_saved(trial):
    overrides = [IMPATIENT, "data.num_workers=1", "train.steps=1000", "checkpoint.every=0"]
    output = trial.start(2, hang_in_the_worker_after_a_while, *overrides).wait(STALLED)
    (step,) = trial.saved()
    assert step == jobs.metrics(trial.folder)[-1]["step"]
    assert f"rank 1 waits for the data of step {step + 1}" in output and "rank 0 waits for the other ranks" in output
    assert "in hang_in_a_library" in output.partition("Data worker")[2]


def kill_the_worker():
    (worker,) = multiprocessing.active_children()
    worker.kill()
    while psutil.Process(worker.pid).status() != psutil.STATUS_ZOMBIE:  # so that it dies within this step
        time.sleep(0.01)


def test_a_data_worker_that_is_killed_in_the_middle_of_a_step_loses_no_step(trial):
    overrides = ["data.num_workers=1", "train.steps=1000", "checkpoint.every=0"]
    trial.start(1, partial(at_step, 3, kill_the_worker), *overrides).wait(1)
    assert trial.saved() == [jobs.metrics(trial.folder)[-1]["step"]] and trial.saved() >= [3]


@pytest.mark.parametrize(
    ("freeze", "codes", "words"),
    [
        (partial(send, signal.SIGSTOP), [STALLED, None], "rank 1 gives no sign of life"),
        (hang_in_a_library, None, "rank 1 runs step 4, in hang_in_a_library"),
    ],
)
def test_a_frozen_rank_is_named_and_the_run_exits(trial, freeze, codes, words):
    job = trial.start(2, partial(at_step, 4, freeze), IMPATIENT)
    for process in job.processes[: 1 if codes else 2]:
        process.join(150)
    ended = [process.exitcode for process in job.processes]
    job.kill()
    # Whichever rank exits first ends the other's wait with an error.
    assert ended == codes if codes else ended in ([STALLED, STALLED], [1, STALLED]), job.output()
    assert words in job.output() and "in _take_step" in job.output().partition("The stacks of rank")[2]
    assert trial.saved() == [2]


def look_at_the_main_thread_with_garbage_due():
    for threshold in range(1, 30):  # one of these starts a collection inside the look
        gc.set_threshold(10**6)
        gc.collect(0)
        garbage = [threading.local()]  # freeing it takes the interpreter's lock on its threads
        garbage.append(garbage)
        del garbage
        gc.set_threshold(threshold)
        assert "place_of_main_thread" in report.place_of_main_thread() and gc.isenabled()
    os._exit(0)


def test_the_watchdog_s_look_at_a_thread_survives_garbage_collection(tmp_path):
    jobs.Job(tmp_path, [], before=look_at_the_main_thread_with_garbage_due).wait(seconds=60)


def signal_and_hang():
    send(signal.SIGTERM)
    hang_in_a_library()


def test_a_signal_ends_a_wait_for_data_and_saves(trial):
    trial.start(1, partial(at_batch, 13, signal_and_hang), "train.stall_seconds=0").wait(128 + signal.SIGTERM)
    assert trial.saved() == [2, 3]
    trial.assert_goes_on_exactly()


def test_a_long_download_on_one_rank_is_no_stall_on_any(trial):
    assert "stalled" not in trial.start(2, partial(at_batch, 7, partial(activity.wait, 8)), IMPATIENT).wait()
    assert jobs.losses(jobs.metrics(trial.folder)) == trial.expected[2]
