"""Whatever writes a file leaves the old one whole, if it fails or is killed."""

import multiprocessing
import os
import signal
from unittest.mock import Mock

import pytest
import torch

import partita
from partita import inputs, regions

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.host


def model():
    return partita.MonotonicCircuit(regions.chain(4), inputs.Categorical(3), 4)


def resume_and_go_on(path):
    """The first call leaves the checkpoint of epoch 0, and the second reads it and writes that of epoch 1."""
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch, partita.use_backend("portable"):
        if not path.exists():
            patch.setattr("partita.circuits.training.run.Run.step", Mock(side_effect=KeyboardInterrupt))
        model().fit(torch.zeros(2, 4), epochs=1, checkpoint=path, progress=False)


WRITERS = {
    "a.partita": lambda path: partita.save(model(), path),
    "a.vtree": lambda path: partita.write(partita.Vtree.balanced(200), path),
    "checkpoint": resume_and_go_on,
}


def exit_code(path, handler):
    """Of a process that writes the file again, and has `handler` for the signal that its 500th byte brings."""

    def write():
        torch.set_num_threads(1)
        signal.signal(signal.SIGXFSZ, handler)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        try:
            WRITERS[path.name](path)
        except OSError:
            os._exit(7)

    process = multiprocessing.get_context("fork").Process(target=write, daemon=True)
    process.start()
    process.join(120)
    return process.exitcode


@pytest.mark.parametrize("name", WRITERS)
def test_the_old_file_stays_whole_and_the_draft_goes_once_it_is_old(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    before = path.read_bytes()
    assert exit_code(path, signal.SIG_IGN) == 7
    assert [*tmp_path.iterdir()] == [path]
    assert exit_code(path, signal.SIG_DFL) == -signal.SIGXFSZ
    assert path.read_bytes() == before

    (draft,) = tmp_path.glob(".*")
    for aged in (draft, *draft.iterdir()):
        assert draft.exists()
        os.utime(aged, (0, 0))
        partita.write(partita.Vtree.balanced(1), tmp_path / "other.vtree")
    assert sorted(os.listdir(tmp_path)) == [name, "other.vtree"]
