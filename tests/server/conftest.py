import threading
from types import SimpleNamespace

import pytest

from dop_rt.config import ClassifierConfig, ServerLimits
from dop_rt.data.labels import validate_labels
from dop_rt.server.app import bind_socket, make_server
from dop_rt.server.label_sets import LabelSets
from dop_rt.server.service import Service
from tests.helpers import LABELS


@pytest.fixture
def start_server(fp32_backbone):
    """A function that starts a real server on loopback, in a thread, and returns its port and its `Service`."""
    running_servers = []

    def start_server(token=None, default_labels=LABELS, thresholds=None, examples=None, **limit_overrides):
        limits = ServerLimits(**limit_overrides)
        labels = validate_labels(default_labels) if default_labels else []
        config = ClassifierConfig(labels, fp32_backbone.spec, examples=examples)
        label_sets = LabelSets(config, limits, (fp32_backbone, None), **thresholds or {})
        service = Service(label_sets, limits)
        server = make_server(service, token)
        listener = bind_socket("127.0.0.1", 0)
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        running_servers.append((server, thread))
        return listener.getsockname()[1], service

    yield start_server
    for server, thread in running_servers:
        server.should_exit = True
        thread.join()


@pytest.fixture
def block_method(monkeypatch):
    """A function that patches a method to record its arguments in `calls`, set `entered`, and wait for `released`."""
    blocker = SimpleNamespace(entered=threading.Event(), released=threading.Event(), calls=[])

    def block_method(target_class, method_name):
        original_method = getattr(target_class, method_name)

        def wait_then_call(*arguments):
            blocker.calls.append(arguments)
            blocker.entered.set()
            assert blocker.released.wait(60)
            return original_method(*arguments)

        monkeypatch.setattr(target_class, method_name, wait_then_call)
        return blocker

    yield block_method
    blocker.released.set()
