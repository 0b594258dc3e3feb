"""DataLoader workers, started after the parent's threads have run."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from tests.misuse.every_layer import EveryLayer
from tests.samples import large_calls
from tests.samples.raw import run_on_copies, written_names
from tests.support import assert_same_bits


class Results(Dataset):
    """A worker inherits the model and the calls, or unpickles them."""

    def __init__(self):
        self.model = EveryLayer().requires_grad_(False)
        self.tokens = torch.arange(50).reshape(2, 25)
        # Not those that write: the copy of their state is torch's own parallel region.
        self.calls = [call for call in large_calls() if not written_names(call[0])]

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index == 0:
            return self.model(self.tokens)
        # After a fork, a parallel region would wait for threads that no longer exist.
        torch.set_num_threads(2)
        results = [run_on_copies(*call) for call in self.calls]
        torch.set_num_threads(1)
        return results


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_worker_gives_the_bits_of_its_parent(method):
    dataset, threads = Results(), torch.get_num_threads()
    try:
        expected = [dataset[0], dataset[1]]
    finally:
        torch.set_num_threads(threads)
    loader = DataLoader(
        dataset, batch_size=None, num_workers=1, multiprocessing_context=method, timeout=120
    )
    assert_same_bits(list(loader), expected)
