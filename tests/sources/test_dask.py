import itertools
import operator
import socket
from pathlib import Path

import distributed
import pytest
import xgboost
from numpy.testing import assert_array_equal

from calibrant.adapters.system import compute
from calibrant.adapters.system.compute import map_ordered, map_with_warnings, worker_number
from calibrant.cli.scoring import Scorer
from calibrant.core.errors import CalibrantWarning, ConfigError, InputError, warn
from tests.synthetic import as_rows, make_bundle, overconfident


def start_cluster(workers, threads):
    """Worker processes, whose working directory is not the test's."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    return distributed.LocalCluster(n_workers=workers, threads_per_worker=threads, **options)


@pytest.fixture(scope="module")
def scheduler():
    with start_cluster(workers=1, threads=2) as cluster:
        yield cluster.scheduler_address


@pytest.fixture(scope="module")
def two_workers():
    """For the release's tests, since each worker takes seconds to import torch."""
    with start_cluster(workers=2, threads=1) as cluster:
        yield cluster.scheduler_address


def test_results_come_in_order_with_few_items_taken_ahead(scheduler):
    items = itertools.count()
    results = map_ordered(operator.neg, items, scheduler)
    assert list(itertools.islice(results, 20)) == [-n for n in range(20)]
    assert next(items) <= 24
    results.close()


def test_a_workers_warnings_reach_the_user_once(scheduler):
    with pytest.warns(CalibrantWarning) as caught:
        list(map_with_warnings(warn, ["old driver", "long text", "old driver"], scheduler))
    assert [str(one.message) for one in caught] == ["old driver", "long text"]


def test_workers_keep_distinct_numbers_and_a_new_one_takes_that_of_a_lost_one():
    with start_cluster(workers=2, threads=1) as cluster, distributed.Client(cluster) as client:

        def numbers(group):
            tasks = {
                at: client.submit(worker_number, group, workers=[at], pure=False)
                for at in client.nthreads()
            }
            return client.gather(tasks)

        before = numbers("one machine")
        assert sorted(before.values()) == [0, 1] and numbers("one machine") == before
        lost, kept = sorted(before, key=before.get)
        assert client.submit(worker_number, "another", workers=[kept]).result() == 0
        client.restart_workers([lost])
        client.wait_for_workers(2)
        after = numbers("one machine")
        assert lost not in after and after[kept] == 1 and sorted(after.values()) == [0, 1]


def test_a_worker_loads_the_model_and_names_a_bad_row(extract, scheduler):
    values = [[float(n)] for n in range(10)]
    matrix = xgboost.DMatrix(values, [n > 4 for n in range(10)], feature_names=["age"])
    xgboost.train({"objective": "binary:logistic"}, matrix, 2).save_model("model.ubj")
    data, model = {"path": "table.csv"}, {"kind": "xgboost", "weights": "model.ubj"}
    Path("table.csv").write_text("id,age\n" + "".join(f"{n},{n}\n" for n in range(10)))
    spread = extract(data, model, shard_rows=3, scheduler=scheduler)
    assert_array_equal(spread.logits, extract(data, model).logits)
    assert spread.logits[0, 1] < 0 < spread.logits[9, 1]
    Path("table.csv").write_text(Path("table.csv").read_text().replace("7,7", "7,inf"))
    with pytest.raises(InputError, match="line 9: XGBoost takes no infinite"):
        extract(data, model, shard_rows=3, scheduler=scheduler)


@pytest.mark.release
def test_workers_give_the_rows_of_a_local_run(extract, photos, net, two_workers):
    local = extract(photos, net, shard_rows=3)
    spread = extract(photos, net, shard_rows=3, scheduler=two_workers)
    for column in local.present():
        assert getattr(spread, column) == pytest.approx(getattr(local, column), abs=1e-6)
    assert not Path("scratch").exists()


def test_workers_score_a_file_as_a_local_run_does(scheduler, tmp_path):
    bundle, rows = make_bundle(), as_rows(*overconfident(500, 3))
    for name, address in (("local.csv", None), ("spread.csv", scheduler)):
        batches = (rows[start : start + 50] for start in range(0, 500, 50))
        assert Scorer(bundle).write(batches, list, tmp_path / name, address)["rows"] == 500
    assert (tmp_path / "spread.csv").read_text() == (tmp_path / "local.csv").read_text()


@pytest.mark.release
def test_a_bad_row_on_a_worker_is_named(extract, photos, net, two_workers):
    Path("photos/7.png").write_text("damaged")
    with pytest.raises(InputError, match=r"line 9 .*7\.png"):
        extract(photos, net, shard_rows=3, scheduler=two_workers)


@pytest.mark.release
def test_a_lost_worker_loses_no_rows(extract, photos, own_model, two_workers):
    fuse = str(Path("fuse").absolute())
    die_once = f"(os.remove({fuse!r}), os._exit(1)) if len(x) == 1 and os.path.exists({fuse!r})"
    model = own_model(f"{die_once} else x[:, :, 0, 0]")
    local = extract(photos, model, shard_rows=3)
    Path(fuse).touch()
    spread = extract(photos, model, shard_rows=3, scheduler=two_workers)
    assert not Path(fuse).exists()
    assert_array_equal(spread.ids, local.ids)
    assert_array_equal(spread.logits, local.logits)


def test_an_address_with_no_scheduler_is_explained(monkeypatch):
    monkeypatch.setattr(compute, "_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConfigError, match="No Dask scheduler answers"):
            list(map_ordered(abs, [1], f"tcp://127.0.0.1:{unused.getsockname()[1]}"))
