import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from calibrant.adapters.project import incoming
from calibrant.adapters.registry.connection import open_mlflow
from tests.pipeline.in_process import submit


@pytest.fixture(scope="session")
def first_project(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("first"))
        assert submit() == (1, "champion")
    return folder.rename(folder.with_name("moved"))


@pytest.fixture
def folder(first_project, tmp_path, monkeypatch):
    """Each test has a copy of a project whose original is gone, which is to say a moved one."""
    monkeypatch.chdir(folder := shutil.copytree(first_project, tmp_path / "project"))
    monkeypatch.setattr(incoming, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder / 'mlflow.db'}")
    with open_mlflow():
        return folder


@pytest.fixture
def webhook():
    """A real one: its `url`, the `posts` that it took, and any `answers` to give first."""
    hook = SimpleNamespace(posts=[], answers=[])

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not hook.answers:
                hook.posts.append(body)
            self.wfile.write(hook.answers.pop() if hook.answers else b"HTTP/1.0 204 OK\r\n\r\n")

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever).start()
        hook.url = f"http://127.0.0.1:{server.server_port}/hooks/s3cret-path"
        yield hook
        server.shutdown()
