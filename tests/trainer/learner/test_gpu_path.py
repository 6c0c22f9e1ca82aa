"""The code that a GPU runs, on a CPU with a reference kernel in place of flash attention."""

import logging
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu.counts import count_decoding, count_publishing, count_training
from benchmarks.gpu.shapes import TINY
from buffer.errors import SaltstreamError
from tests.support import tiny
from tests.trainer.learner.test_learner import (
    assert_same_as_plain,
    gradient,
    learner_for,
    pack,
    random_groups,
)
from trainer.compute import compiled
from trainer.config.parse import build
from trainer.distributed.ranks import ALONE_ON_CPU
from trainer.learner.loading import load_learner
from trainer.prefix_tree import fused_attention, head


@pytest.fixture(scope="module")
def revealing(tmp_path_factory):
    return {name: tiny.save_revealing(tmp_path_factory.mktemp("model"), name) for name in tiny.REVEALING}


@pytest.mark.parametrize("name", tiny.REVEALING)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 10**6),
    longest=st.sampled_from([10, 300]),
    budget=st.sampled_from([60, 4096]),
    stored_keys=st.sampled_from([0, 8]),
    recompute=st.sampled_from([False, 1, True]),
)
def test_random_trees_give_the_plain_logprobs_and_gradient(
    revealing, name, seed, longest, budget, stored_keys, recompute
):
    changes = {"kernels": "fused", "micro_batch_tokens": budget, "activation_checkpointing": recompute}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused_attention, "STORED_KEYS", stored_keys)
        patch.setattr(head, "FEW_LOGITS", 50 * tiny.VOCABULARY)
        groups = random_groups(seed, groups=2, longest=longest)
        assert assert_same_as_plain(revealing[name], groups, 0.7, **changes).sharded_model.fused


@pytest.mark.parametrize("name", tiny.QUIRKS)
def test_every_architecture_is_fused_unless_it_has_a_cap_or_sinks(tmp_path, name):
    path = tiny.save_quirky(tmp_path, name)
    learner = assert_same_as_plain(path, random_groups(0, groups=1), kernels="fused")
    assert learner.sharded_model.fused == (name not in ("gemma2", "gpt_oss"))


def off_by_one(real, *args, window_size, **options):
    return real(*args, window_size=(window_size[0] + (window_size[0] >= 0), 0), **options)


def wrong_key_heads(real, query, key, value, *args, **options):
    return real(query, key.flip(1), value.flip(1), *args, **options)


def wrong_gradient(real, query, key, *args, **options):
    return real(query, 0.8 * key + 0.2 * key.detach(), *args, **options)


def missing(*_, **__):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize("fault", [off_by_one, wrong_key_heads, wrong_gradient, missing])
def test_a_wrong_kernel_is_caught_aloud_and_the_result_stays_right(revealing, monkeypatch, caplog, fault):
    real, path = fused_attention.varlen_attn, revealing["one sliding layer"]
    monkeypatch.setattr(
        fused_attention, "varlen_attn", lambda *args, **options: fault(real, *args, **options)
    )
    with caplog.at_level(logging.WARNING):
        assert not assert_same_as_plain(path, random_groups(0), kernels="fused").sharded_model.fused
    assert caplog.text.count("fused attention failed its self-check on cpu") == 1
    assert not learner_for(path, kernels="fused", compute_dtype="bfloat16").sharded_model.fused


def test_rounding_in_bfloat16_raises_no_false_alarm(revealing):
    for path in revealing.values():
        assert learner_for(path, kernels="fused", compute_dtype="bfloat16").sharded_model.fused


def test_a_wrong_compiler_is_caught_aloud(revealing, monkeypatch, caplog):
    monkeypatch.setattr(compiled, "_compile", lambda function: lambda *args: 1.01 * function(*args))
    learner = assert_same_as_plain(revealing["tied head"], random_groups(0), kernels="fused", compile=True)
    assert (
        not learner.sharded_model.compiled
        and "The compiled Qwen2RMSNorm failed its self-check" in caplog.text
    )


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text", "diffllama"])
def test_all_compiled_code_is_checked_at_a_real_length_and_then_serves_every_pass(
    tmp_path, monkeypatch, name
):
    """These have norms for each head, on transposed inputs, and with no weight.

    Inductor itself needs a C++ compiler and a minute, so the acceptance run in tests/system has that.
    """
    lengths, calls, real = [], Counter(), torch.compile

    def backend(graph, inputs, **_):
        number = len(lengths)
        lengths.append(max(max(each.shape, default=0) for each in inputs if isinstance(each, torch.Tensor)))
        return lambda *inputs: calls.update([number]) or graph(*inputs)

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: real(function, backend=backend, **options)
    )
    path, changes = tiny.save_quirky(tmp_path, name), {"kernels": "fused", "micro_batch_tokens": 1000}
    learner = learner_for(path, compile=True, **changes)
    checked = len(lengths)
    calls.clear()
    for seed in range(1, 4):
        learner.backward(pack(learner, random_groups(seed, longest=40 * seed)))
    learner.probe([3, 4, 5, 6])
    assert learner.sharded_model.compiled and min(lengths) >= 1000
    assert 8 <= checked == len(lengths) == len(calls)
    assert_same_as_plain(path, random_groups(0), compile=True, **changes)


class Casts(TorchDispatchMode):
    """Counts casts to bfloat16 of tensors with this shape."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.count = shape, 0

    def __torch_dispatch__(self, operator, _types, args=(), options=None):
        result = operator(*args, **(options or {}))
        if operator is torch.ops.aten._to_copy.default and result.dtype == torch.bfloat16:
            self.count += result.shape == self.shape
        return result


def test_passes_cast_no_weights_and_see_each_update(revealing):
    learner = learner_for(revealing["tied head"], compute_dtype="bfloat16", micro_batch_tokens=30, lr=0.01)
    packed, text = pack(learner, random_groups(0)), list(range(3, 40))
    before = learner.probe(text).logprobs
    with Casts(learner.model.lm_head.weight.shape) as casts:
        learner.backward(packed)
    assert len(packed.trees) > 3 and casts.count == 0
    assert {weight.grad.dtype for weight in learner.model.parameters()} == {torch.float32}
    learner.update(1)
    plain = tiny.plain_model(revealing["tied head"])
    plain.load_state_dict(learner.model.state_dict())
    expected = tiny.plain_logprobs(plain, text)
    after, before = (
        (torch.tensor(x) - expected).abs().mean() for x in (learner.probe(text).logprobs, before)
    )
    assert after < 0.05 < 0.3 < before


def test_with_lora_the_reference_is_the_same_model_with_its_adapter_off(model):
    config = build({"model.name": model, "trainer": {"lora.rank": 4, "kl_coef": 0.5, "lr": 0.01}})
    learner, groups = load_learner(config, None, ALONE_ON_CPU), random_groups(0)
    learner.backward(pack(learner, groups))
    learner.update(1)
    seen, initial, terms = learner.backward(pack(learner, groups)), tiny.plain_model(model), []
    sequences = [sample.sequence for tree in seen.trees for sample in tree.samples]
    ours = torch.tensor(seen.log_ratios[0]) + torch.cat([torch.tensor(s.logprobs) for s in sequences])
    terms = torch.cat([tiny.plain_logprobs(initial, s.tokens)[s.sampled() - 1] for s in sequences]) - ours
    assert 0.01 < seen.terms["kl"] == pytest.approx((terms.exp() - terms - 1).mean().item(), rel=1e-3)
    assert [term.model for term in learner.objective.terms] == [None]


def limit_memory(learner, fits):
    """Running out happens in a backward pass, so that part of the gradient is already there."""

    def check(_module, _inputs, output):
        def fail(_gradient):
            raise torch.OutOfMemoryError("CUDA out of memory")

        if output.requires_grad and not fits(output.shape[1]):
            output.register_hook(fail)

    learner.sharded_model._model.model.layers[0].register_forward_hook(check)


@pytest.mark.parametrize(("dtype", "noise"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_running_out_of_memory_repeats_the_step_with_the_same_gradient(revealing, caplog, dtype, noise):
    groups, changes = random_groups(1, groups=8), {"kernels": "fused", "compute_dtype": dtype}
    roomy, cramped = (
        learner_for(revealing["tied head"], micro_batch_tokens=250, **changes) for _ in range(2)
    )
    sizes = []
    limit_memory(cramped, lambda tokens: sizes.append(tokens) or len(sizes) == 1 or tokens < 150)
    expected, early = roomy.backward(pack(roomy, groups)), pack(cramped, groups)
    seen = cramped.backward(early)
    assert seen.loss == pytest.approx(expected.loss, abs=noise / 10) and len(seen.trees) > len(expected.trees)
    assert (gradient(cramped.model) - gradient(roomy.model)).norm() < noise * gradient(roomy.model).norm()
    cramped.backward(early)  # as the next batch is, it was packed before memory ran out
    assert caplog.text.count("ran out of memory") == 1
    assert f"trainer.micro_batch_tokens = {cramped.micro_batch_tokens}" in caplog.text


def test_recomputation_is_the_last_resort_and_then_the_error_names_settings(model):
    roomy, cramped, hopeless = (learner_for(model) for _ in range(3))
    limit_memory(cramped, lambda _: cramped.sharded_model.recomputes)
    limit_memory(hopeless, lambda _: False)
    for learner in (roomy, cramped):
        learner.backward(pack(learner, random_groups(0)))
    assert (gradient(cramped.model) - gradient(roomy.model)).norm() < 1e-4 * gradient(roomy.model).norm()
    assert cramped.micro_batch_tokens == roomy.micro_batch_tokens
    with pytest.raises(SaltstreamError, match="Lower generator.max_context_tokens, or train an adapter"):
        hopeless.backward(pack(hopeless, random_groups(0)))
    assert all(weight.grad is None for weight in hopeless.model.parameters())


@pytest.mark.parametrize("loss", ["ppo", "gspo", "cispo"])
def test_a_training_pass_has_one_attention_call_a_layer_and_one_read_back(loss):
    counted = count_training(TINY, 3, 200, 50, loss=loss)
    assert (counted["attention_calls_per_layer"], counted["read_backs"]) == (1, 1)


def test_the_portable_pass_reads_back_once_too_and_the_counter_sees_its_many_calls():
    counted = count_training(TINY, 3, 200, 50, kernels="portable")
    assert counted["attention_calls_per_layer"] > 3 and counted["read_backs"] == 1


def test_a_decode_step_costs_the_same_for_any_number_of_requests():
    few, many = count_decoding(TINY, 8), count_decoding(TINY, 256)
    assert few == many and (many["attention_calls_per_layer"], many["read_backs"]) == (1, 1)
    assert count_decoding(TINY, 256, "portable")["operators"] > 2 * many["operators"]


def test_a_patch_takes_a_few_read_backs_for_any_number_of_tensors():
    few, many = (count_publishing(TINY | {"num_hidden_layers": layers}) for layers in (1, 12))
    assert many["tensors"] > 100 and 0 < few["read_backs"] == many["read_backs"] <= 16
