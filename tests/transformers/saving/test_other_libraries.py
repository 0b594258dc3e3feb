"""Libraries that would save packed layers, and then not open them."""

import pytest
import torch

import torch_cpuops as cpuops
from tests.models.pretrained import download
from tests.support import assert_same_bits

pytestmark = pytest.mark.slow  # for their imports


def test_diffusers(tmp_path):
    import diffusers

    model = diffusers.DiTTransformer2DModel(2, 16, num_layers=1, sample_size=4, norm_num_groups=1)
    model.save_pretrained(tmp_path / "dense")
    assert cpuops.quantize(model).replaced
    pipeline = diffusers.DDPMPipeline(unet=model, scheduler=diffusers.DDPMScheduler())
    for each in (model, pipeline):
        with pytest.raises(ValueError, match=r"is packed, and .* could not load it again"):
            each.save_pretrained(tmp_path / "packed")
    assert not (tmp_path / "packed").exists()


def test_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    body = Transformer(download("sentence-transformers/all-MiniLM-L6-v2"))
    model = SentenceTransformer(modules=[body, Pooling(384), Dense(384, 16)], device="cpu")
    cpuops.quantize(model[0])
    model.save(str(tmp_path / "body"), create_model_card=False)
    again = SentenceTransformer(str(tmp_path / "body"), device="cpu")
    assert_same_bits(*(torch.tensor(each.encode(["A sentence."])) for each in (again, model)))

    cpuops.quantize(model)
    with pytest.raises(ValueError, match=r"2\.linear is packed"):
        model.save_pretrained(str(tmp_path / "whole"))
    assert not (tmp_path / "whole").exists()
