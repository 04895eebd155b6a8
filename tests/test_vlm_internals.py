"""Each private part of transformers or peft that the VLM uses. A failure here names what a new version changed."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.vlm import attention, internals
from models.vlm.tiny import tiny_model, tiny_processor
from tests.support import jobs
from tests.support.models import ROWS, build, disturb, our_logits, stock_model
from tests.support.vlm import batch_of


def test_private_attributes_of_libraries_are_used_in_the_named_places_only():
    private = re.compile(r"(?<!\bself)(?<!\btask)\._[a-z]\w+")
    users = {path.name for path in (jobs.ROOT / "models/vlm").rglob("*.py") if private.search(path.read_text())}
    assert "internals.py" in users and users <= {"internals.py", "export.py"}


def test_the_layers_call_the_attention_that_the_config_names(parts, corpus, monkeypatch):
    calls, one_by_one = [], attention._one_by_one
    monkeypatch.setattr(attention, "_one_by_one", lambda *a, **k: calls.append(a[4]) or one_by_one(*a, **k))
    recipe, task = build(parts.qwen("qwen3_vl"))
    task(batch_of(recipe, ROWS, corpus))
    assert calls == [False, False, True, True]  # once for each block of the tower, then causally for the decoder's
    with task.stock_attention():
        assert internals.attention_name(task.model.get_decoder().config) == "sdpa"
    assert internals.attention_name(task.model.get_decoder().config) == attention.TEXT_ATTENTION


def test_the_repeated_blocks_are_the_layers_of_the_tower_and_the_decoder(parts):
    model = stock_model(parts.qwen("qwen3_vl"))
    assert internals.repeated_blocks(model) == [*model.model.visual.blocks, *model.get_decoder().layers]


def test_only_a_mixture_of_experts_has_a_balance_loss(parts):
    assert internals.balance_loss(stock_model(parts.qwen("qwen3_vl"))) is None
    balance = internals.balance_loss(stock_model(parts.qwen("qwen3_vl_moe")))
    assert balance((torch.zeros(6, 4),), 4, 2).item() == pytest.approx(2)  # an even router: the experts a token


def test_the_delta_rule_goes_on_from_a_state(parts):
    rule = internals.delta_rule(stock_model(parts.qwen("qwen3_5")).get_decoder().layers[0].linear_attn)
    query, key, value, decay, strength = *torch.randn(3, 1, 9, 2, 4), -torch.rand(1, 9, 2), torch.rand(1, 9, 2)

    def run(part, state):
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return rule(query[:, part], key[:, part], value[:, part], g=decay[:, part], beta=strength[:, part], **options)

    torch.testing.assert_close(run(slice(5, 9), run(slice(5), None)[1])[0], run(slice(9), None)[0][:, 5:])


def test_the_cache_comes_back_under_its_name(parts):
    model = stock_model(parts.smolvlm)
    output = model.base_model(input_ids=torch.tensor([[1, 2, 3]]), use_cache=True)
    assert output[internals.cache_name(model)].get_seq_length() == 3


def test_deepstack_features_go_to_the_same_tokens_by_place_as_by_mask(parts):
    decoder = stock_model(parts.qwen("qwen3_vl")).get_decoder()
    hidden, features, mask = torch.randn(1, 4, 8), torch.randn(2, 8), torch.tensor([[False, True, False, True]])
    expected = decoder._deepstack_process(hidden.clone(), mask, features)
    internals.index_deepstack_by_place(decoder)
    for places in (mask, torch.tensor([1, 3])):
        torch.testing.assert_close(decoder._deepstack_process(hidden.clone(), places, features), expected)


def test_adapters_switch_off_and_on_without_thawing_anything(parts, corpus):
    recipe, task = build(parts.qwen("qwen3_vl"), "model.lora={rank: 2, parts: [vision, connector, language]}")
    batch = batch_of(recipe, ROWS[:1], corpus)
    base = our_logits(task, batch)
    disturb(task.model)
    tuned = our_logits(task.requires_grad_(False), batch)
    with internals.adapters_off(task.model):
        assert torch.equal(our_logits(task, batch), base) and not torch.equal(tuned, base)
    assert torch.equal(our_logits(task, batch), tuned) and not any(p.requires_grad for p in task.parameters())


def test_experts_that_are_stored_transposed_load_as_views(tmp_path):
    model = tiny_model("qwen3_vl_moe", tiny_processor("qwen3_vl_moe"), {"hidden_size": 96})
    model.save_pretrained(tmp_path)
    weights = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    published = {key: (value.mT if ".experts." in key else value).contiguous() for key, value in weights.items()}
    save_file(published, tmp_path / "model.safetensors", metadata={"format": "pt"})
    with internals.transposing_without_copies():
        loaded = stock_model(str(tmp_path))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert [weight.is_contiguous() for name, weight in loaded.named_parameters() if ".experts." in name] == [False] * 4


@pytest.mark.parametrize("options", [[], ["model.flat_rows=false"]])
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
def test_neither_cudnn_attention_nor_a_3d_convolution_can_run(parts, corpus, monkeypatch, family, options):
    """test_vlm.py shows that the linear layer in the convolution's place gives the stock model's results."""
    torch.backends.cuda.enable_cudnn_sdp(True)
    recipe, task = build(parts.qwen(family), "metrics.max_new_tokens=1", *options)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    monkeypatch.setattr(torch.nn.functional, "conv3d", lambda *_: pytest.fail("the patch embedding is a convolution"))
    batch = batch_of(recipe, ROWS, corpus)
    task.eval().generate(batch)
    task.train()(batch)["text"].sum.backward()
    assert task.model.model.visual.patch_embed.proj.weight.grad.any()


def test_the_tower_s_variable_length_attention_asks_for_a_window_that_cudnn_does_not_take(monkeypatch):
    windows = []
    monkeypatch.setattr(attention, "_has_varlen_kernel", lambda _: True)
    monkeypatch.setattr(
        "torch.nn.attention.varlen.varlen_attn",
        lambda query, *_, scale, window_size: windows.append(window_size) or query,
    )
    attention.attend(None, *torch.randn(3, 1, 2, 200, 8), cu_seq_lens_q=torch.tensor([0, 140, 200]))
    assert windows == [(140, 140)]
