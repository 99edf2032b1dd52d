from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from rig import MiB
from torch_keel.runtime import devices
from torch_keel.runtime.launch.launcher import Launcher
from torch_keel.runtime.launch.replay import Replayer

pytestmark = pytest.mark.filterwarnings("ignore:keel.\\d")


@pytest.fixture(autouse=True)
def seconds(monkeypatch):
    """What each launch is taken to last, so that the machine's load decides nothing."""
    supposed = [1e-6]
    monkeypatch.setattr(Replayer, "_seconds", lambda self, launch: supposed[0])
    return supposed


def warm(run):
    run()
    run()
    torch.keel.synchronize()


@pytest.fixture
def forbid_launches(monkeypatch):
    def refuse(*args):
        raise AssertionError("a launch was recorded again")

    def forbid():
        if devices.get(0).limits.largest_block > MiB and devices.get(0).limits.slice_seconds > 0.01:
            monkeypatch.setattr(Launcher, "launch", refuse)

    return forbid


def test_inputs_move_results_are_kept_and_random_numbers_advance(forbid_launches):
    def function(x, scale):
        return F.dropout(x * scale, 0.5).cumsum(0) + torch.rand_like(x)

    compiled, inputs = torch.compile(function), [torch.randn(32).to("keel") for _ in range(40)]
    warm(lambda: compiled(inputs[0], torch.tensor(1.0)))
    torch.manual_seed(1)
    want = [function(x, torch.tensor(float(i))).cpu() for i, x in enumerate(inputs)]
    forbid_launches()
    torch.manual_seed(1)
    got = [compiled(x, torch.tensor(float(i))) for i, x in enumerate(inputs)]
    torch.testing.assert_close([each.cpu() for each in got], want)


def test_a_bad_index_in_a_replay_raises_with_its_op_and_spoils_only_what_depends_on_it(forbid_launches):
    compiled = torch.compile(lambda ids, table: (F.embedding(ids, table).cumsum(0) + 1, table * 2))
    table, good, bad = (x.to("keel") for x in (torch.ones(4, 2), torch.tensor([0, 3]), torch.tensor([0, 4])))
    warm(lambda: compiled(good, table))
    forbid_launches()
    (spoiled, unrelated), (fine, _) = compiled(bad, table), compiled(good, table)
    with pytest.raises(IndexError, match="embedding"):
        spoiled.cpu()
    assert fine.cpu().sum() == 10 and unrelated.cpu().sum() == 16


def test_threads_share_a_compiled_function():
    compiled = torch.compile(lambda x: (x * 2).cumsum(0) + 1)
    compiled(torch.ones(8).to("keel"))

    def work(n):
        return [compiled(torch.full((8,), float(n)).to("keel")).cpu()[-1].item() for _ in range(20)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [[16 * n + 1] * 20 for n in range(3)]


def test_a_graph_is_replayed_with_no_work_for_each_launch(forbid_launches):
    graph, x = torch.keel.Graph(), torch.zeros(32, device="keel")
    with torch.keel.graph(graph):
        y = x.add_(1).cumsum(0).flip(0)
    warm(graph.replay)
    forbid_launches()
    for _ in range(40):
        graph.replay()
    assert y.tolist() == list(range(42 * 32, 0, -42))
