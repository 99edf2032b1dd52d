from functools import partial

import pytest

from torch_keel import lang as k
from torch_keel.plans import stalls
from torch_keel.runtime.stored_programs import StoredPrograms
from torch_keel.settings import settings


def made(amount):
    return k.Late(0, float).map(abs).map(partial(max, amount)).change


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "cache_dir", tmp_path)
    return StoredPrograms("a target")


def test_keys_are_told_apart_by_type_and_by_what_their_closures_hold(store):
    keys = [1, 1.0, True, 0.0, -0.0, k.Const(1), (1,), k.Static((1,)), k.f32, k.float32, made(1), made(2)]
    assert [store(key, partial(int, number)) for number, key in enumerate(keys)] == list(range(len(keys)))
    assert store(made(2), pytest.fail) == len(keys) - 1
    assert StoredPrograms("another target")(made(2), lambda: "new") == "new"


@pytest.mark.parametrize("key", [lambda: 0, object()])
def test_what_a_user_made_is_traced_every_time(store, key):
    assert [store(key, partial(int, number)) for number in range(2)] == [0, 1]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_terminal_is_told_once_of_a_long_stall(monkeypatch, capfd, is_terminal):
    monkeypatch.setattr(stalls, "_seconds", 0.0)
    monkeypatch.setattr(stalls.os, "isatty", lambda _: is_terminal)
    stalls.note(1)
    assert not capfd.readouterr().err
    for _ in range(20):
        stalls.note(1)
    assert capfd.readouterr().err.count("compiling") == is_terminal
