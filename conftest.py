import gc

import pytest

gc.set_threshold(50_000)  # torch, MLflow and the rest make each full collection slow
collect_ignore = ["src/calibrant/adapters/store/migrations"]  # only Alembic can import those


@pytest.fixture(autouse=True)
def examples_write_to_a_temporary_folder(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if isinstance(request.node, pytest.DoctestItem):
            patch.chdir(tmp_path_factory.mktemp("example"))
        yield
