"""Whatever becomes of the model's tensors during `generate`, the plan reads no freed memory."""

import pickle
import threading
import weakref

import pytest
import torch
from torch import nn

from tests.support import assert_same_bits
from tests.transformers.generation.models import answer, fresh, planned, prompt
from torch_cpuops.packed import PackedTensor
from torch_cpuops.transformers import growing_cache


class AfterFirstToken:
    """A streamer, with an action for each token."""

    def __init__(self, *actions):
        self.actions = [None, *actions]  # the prompt comes first

    def put(self, _tokens):
        if self.actions and (action := self.actions.pop(0)):
            action()

    def end(self):
        assert not self.actions


def tensors_of(module):
    matrices = [
        getattr(weight, name)
        for weight in module.parameters()
        if isinstance(weight, PackedTensor)
        for name in weight.__tensor_flatten__()[0]
    ]
    tensors = [*module.parameters(), *module.buffers(), *matrices]
    plain = [x for x in tensors if type(x) in (torch.Tensor, nn.Parameter) and x.numel()]
    return list({id(x): x for x in plain}.values())


def watched(tensors):
    """Moves them into arrays that are overwritten when torch lets go, as freed memory may be."""
    freed = []
    for x in tensors:
        memory = x.detach().contiguous().view(-1).view(torch.uint8).numpy().copy()
        lent = memory[:]
        weakref.finalize(lent, lambda memory=memory: freed.append(memory.fill(0xFF)))
        x.data = torch.from_numpy(lent).view(x.dtype).view(x.shape)
    return freed


def assert_unmoved_by(action, model):
    expected = answer(model, prompt(5))
    with planned() as counts:
        assert_same_bits(answer(model, prompt(5), streamer=AfterFirstToken(action)), expected)
    assert counts.calls >= 4


@pytest.mark.parametrize("name", ["llama", "qwen35", "qwen35moe"])
def test_sharing_the_model(name):
    model = fresh(name)
    tensors = tensors_of(model)
    freed = watched(tensors)

    def share():
        model.share_memory()
        assert not freed

    assert_unmoved_by(share, model)
    assert all(x.is_shared() for x in tensors)
    assert len(freed) == len(tensors)


def test_the_parts_outside_the_decoders_are_kept_too():
    model = fresh("qwen2")
    for part in (model.model.layers[0], model.lm_head):
        part.register_forward_hook(lambda *_: None)
    freed = watched(tensors_of(model))
    assert_unmoved_by(lambda: model.share_memory() and freed and pytest.fail("freed"), model)


def regrow(x):
    storage = x.untyped_storage()
    storage.resize_(storage.nbytes() + 64)


CHANGES = {
    "data": lambda x: setattr(x, "data", x.detach().clone()),
    "set_": lambda x: x.set_(x.clone()),
    "a larger storage": regrow,
    "an empty storage": lambda x: x.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_memory_for_each_tensor(change):
    model, litter = fresh("qwen35"), []

    def act():
        for x in set(tensors_of(model.model.layers)) - set(tensors_of(model.model.embed_tokens)):
            size = x.untyped_storage().nbytes()
            CHANGES[change](x)
            litter.append(torch.full([size], 0xFF, dtype=torch.uint8))  # into what was just freed

    assert_unmoved_by(act, model)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_a_state_dict(assign):
    model = fresh("qwen35")
    state = {key: x.clone() for key, x in model.state_dict().items()}
    watched(tensors_of(model))
    assert_unmoved_by(lambda: model.load_state_dict(state, assign=assign), model)


def test_another_dtype_waits_for_the_next_call():
    model = fresh("qwen35")
    watched(tensors_of(model))
    assert_unmoved_by(lambda: model.model.layers.to(torch.bfloat16), model)


def test_sharing_from_another_thread():
    model = fresh("qwen35moe")
    expected, freed = answer(model, prompt(64), 8), watched(tensors_of(model))
    thread = threading.Thread(target=model.share_memory)

    def finish():
        thread.join()
        assert not freed

    streamer = AfterFirstToken(thread.start, *[None] * 5, finish)
    assert_same_bits(answer(model, prompt(64), 8, streamer=streamer), expected)


def test_sharing_the_cache_between_steps():
    model = fresh("qwen35")
    expected, cache = answer(model, prompt(5)), growing_cache(model.config)

    def share():
        for layer in cache.layers:
            is_attention = hasattr(layer, "rooms")
            for x in (
                layer.rooms if is_attention else (layer.conv_states[0], layer.recurrent_states[0])
            ):
                x.share_memory_()

    assert_same_bits(
        answer(model, prompt(5), cache=cache, streamer=AfterFirstToken(share)), expected
    )


def test_a_cache_that_moves_during_a_step_is_refused():
    model, done = fresh("qwen2"), threading.Event()
    cache = growing_cache(model.config)

    def keep_moving():
        while not done.wait(1e-4):
            regrow(cache.layers[0].rooms[0])

    thread = threading.Thread(target=keep_moving)
    try:
        with pytest.raises(RuntimeError, match="another thread moved the cache"):
            answer(model, prompt(5), 250, cache=cache, streamer=AfterFirstToken(thread.start))
    finally:
        done.set()
        thread.join()


def test_the_tensors_stay_where_and_what_they_were():
    model = fresh("qwen2")
    tensors = tensors_of(model)
    places = [x.data_ptr() for x in tensors]

    def look():
        answer(model, prompt(2), 1)  # a second holder, which lets go first
        assert [x.data_ptr() for x in tensors] == places
        assert_same_bits(pickle.loads(pickle.dumps(tensors[:3])), tensors[:3])

    assert_unmoved_by(look, model)
    assert [x.data_ptr() for x in tensors] == places
    for x in tensors:
        assert x.untyped_storage().resizable() and not x.is_shared()
        x._lazy_clone()  # which takes only a storage that owns its memory


def test_shared_memory_stays_shared():
    model = fresh("qwen2").share_memory()
    tensors = tensors_of(model)
    places = [x.data_ptr() for x in tensors]
    assert_unmoved_by(model.share_memory, model)
    assert [x.data_ptr() for x in tensors] == places


def test_a_move_to_another_kind_of_shared_memory_is_refused(tmp_path):
    model = fresh("qwen2")
    weight = model.model.norm.weight
    mapped = torch.from_file(str(tmp_path / "weight"), shared=True, size=len(weight))
    weight.data = mapped.copy_(weight.detach())

    def move():  # as `share_memory_` does under the other strategy, whose manager is a process
        weight.untyped_storage()._swap_data_ptr_(weight.detach().clone().untyped_storage())

    with pytest.raises(RuntimeError, match="another kind of shared memory"):
        answer(model, prompt(5), streamer=AfterFirstToken(move))
