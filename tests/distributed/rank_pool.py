"""Real processes in a gloo group on the loopback interface, kept alive between tests."""

import contextlib
import datetime
import multiprocessing.connection
import os
import socket
import sys
import tempfile
import traceback
from unittest import mock

import torch
import torch.distributed as dist

import graphfuse as gf
from support import assert_close, poison_allocations

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
PATIENCE = 300  # seconds; only a test that fails waits this long


def _serve(rank, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    poison_allocations()
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=3, rank=rank)
    # The pair leaves out process 0, so that ranks in the group differ from global ones.
    groups = {3: dist.group.WORLD, 2: dist.new_group([1, 2], timeout)}
    while True:
        size, backend, function, arguments = connection.recv()
        torch.manual_seed(0)
        try:
            with gf.use_backend(backend):
                connection.send((None, function(groups[size], *arguments)))
        except BaseException:  # pytest's failures are no Exception
            connection.send((traceback.format_exc(), None))


class RankPool(contextlib.AbstractContextManager):
    """`run(size, function, *arguments)` calls `function(group, *arguments)` on 2 or 3 ranks."""

    def __init__(self):
        self._processes, self._connections = [], []

    def _start(self):
        # A fork server imports torch once for every pool of the test run.
        context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
        context.set_forkserver_preload(["graphfuse.distributed", "pytest"])
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(3):
            ours, theirs = context.Pipe()
            arguments = (rank, os.path.join(self._folder.name, "store"), theirs)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._connections.append(ours)
            theirs.close()

    def run(self, size, function, *arguments, backend=None, doomed=None):
        """The ranks' results. No answer is expected from the `doomed` rank."""
        backend = backend or gf.backend_for(torch.empty(0))
        if not self._processes:
            self._start()
        waiting = dict(zip(self._connections[-size:], range(size), strict=True))
        for connection in waiting:
            connection.send((size, backend, function, arguments))
        waiting = {connection: rank for connection, rank in waiting.items() if rank != doomed}
        results = [None] * size
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, 2 * PATIENCE)
                assert ready, f"ranks {list(waiting.values())} did not answer"
                rank = waiting.pop(ready[0])
                failure, results[rank] = ready[0].recv()
                assert failure is None, f"rank {rank}: {failure}"
        except BaseException:
            self.close()  # the other ranks may be stuck in a collective
            raise
        return results

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._connections = [], []

    def __exit__(self, *_):
        self.close()


def own_rows(x, boundaries, group):
    """This rank's rows of a matrix that every rank drew from the same seed."""
    return x[..., boundaries[group.rank()] : boundaries[group.rank() + 1], :]


def whole(rows, group):
    """Every rank's rows, joined."""
    parts = [None] * group.size()
    dist.all_gather_object(parts, rows.detach().clone(), group)
    return torch.cat(parts, -2)


def compare(group, boundaries, sharded, single, *inputs):
    """Checks `sharded` on each rank's rows against `single` on all in float64, gradients too."""
    ours = [own_rows(x, boundaries, group).clone().requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    actual, expected = sharded(*ours), single(*exact)
    assert actual.dtype == inputs[0].dtype
    assert_close(whole(actual, group), expected, what="output")
    grad = torch.randn(expected.shape).to(actual)
    found = torch.autograd.grad(actual, ours, own_rows(grad, boundaries, group))
    wanted = torch.autograd.grad(expected, exact, grad.double())
    for one, other in zip(found, wanted, strict=True):
        assert_close(whole(one, group), other, what="gradient")


@contextlib.contextmanager
def recorded_collectives():
    """Yields a list that gains (name, bytes handed over) for each collective on tensors."""
    calls = []

    def spy(name):
        def recorded(out, sent, *arguments, **keywords):
            calls.append((name, sent.nbytes))
            return original(out, sent, *arguments, **keywords)

        original = getattr(dist, name)
        return mock.patch.object(dist, name, recorded)

    with spy("all_gather"), spy("all_to_all_single"):
        yield calls
