import json
import math
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig

from canter import CheckpointError, InvalidHyperparameter
from canter.llm import DPOTrainer
from canter.llm.adapters import layers_to_adapt
from canter.llm.packing import Reply
from tests.llm.tiny import END, PAIRS, TEMPLATE, dpo, grpo, ids, make_model, make_tokenizer, plain_log_probs

pytestmark = pytest.mark.usefixtures("no_curves")
FIRST = {"lora_rank": 2, "lora_alpha": 6, "learning_rate": 0.03}


@pytest.fixture(scope="module")
def first_run(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("canter.runs.member.draw_curve", lambda *_: None)
        dpo(FIRST, model=model_folder, tokenizer=make_tokenizer(TEMPLATE + " "), log_dir=folder).train(2)
    return folder


def on_base(adapter):
    return PeftModel.from_pretrained(make_model(), adapter)


@torch.no_grad()
def sums(model):
    replies = [(ids(p["prompt"]), (*ids(p[side]), END)) for p in PAIRS for side in ("chosen", "rejected")]
    return torch.stack([plain_log_probs(model, *reply).sum() for reply in replies]).view(-1, 2)


def margin(model, reference):
    gains = sums(model) - sums(reference)
    return 0.1 * (gains[:, 0] - gains[:, 1]).mean().item()


def edit(adapter, **changes):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("start", ["run", "adapter", "object"])
def test_a_run_goes_on_from_an_adapter_which_is_also_its_reference(start, first_run, tmp_path):
    model = {"run": first_run, "adapter": first_run / "adapter"}.get(start) or on_base(first_run / "adapter")
    options = {"log_dir": tmp_path, "device": "cpu", "tokenizer": make_tokenizer() if start == "object" else None}
    trainer = DPOTrainer(model, PAIRS, {"learning_rate": 0.01, "max_completion_length": 6}, **options)
    assert (trainer.config["lora_rank"], trainer.config["lora_alpha"]) == (2, 6)
    assert start == "object" or trainer.tokenizer.chat_template == TEMPLATE + " "
    assert trainer.train(1)["loss"] == pytest.approx(math.log(2), abs=1e-6)
    saved, first = on_base(tmp_path / "adapter"), on_base(first_run / "adapter")
    for same in (trainer.model, AutoModelForCausalLM.from_pretrained(tmp_path / "model")):
        torch.testing.assert_close(sums(saved), sums(same), atol=1e-4, rtol=0)

    resumed = DPOTrainer(first_run, PAIRS, resume=True, **options)
    assert resumed.train(1)["margin"] == pytest.approx(margin(saved, first), abs=1e-5)
    assert abs(margin(first, make_model())) > 0.01
    with pytest.raises(CheckpointError, match="started from other weights"):
        dpo(model=make_model(), config={"lora_alpha": 6}, log_dir=tmp_path, resume=True)


@pytest.mark.parametrize("rank", [2, None])
def test_grpos_reference_stays_the_model_with_the_adapter_as_it_was(rank, first_run, tmp_path):
    reply = Reply(ids("a b"), ids("yes 1 </s>"))
    expected = plain_log_probs(on_base(first_run / "adapter"), reply.prompt, reply.tokens)
    trainer = grpo({"lora_rank": rank}, model=first_run, log_dir=tmp_path)
    assert trainer.train(1)["kl"] == pytest.approx(0, abs=1e-9) and trainer.train(1)["kl"] > 1e-5
    for policy in (trainer._policy, grpo({"lora_rank": rank}, model=first_run, log_dir=tmp_path, resume=True)._policy):
        torch.testing.assert_close(policy.reference_log_probs([reply])[0], expected, atol=1e-5, rtol=0)


def test_a_trainers_model_brings_its_tokenizer_and_is_trained_in_place():
    first = dpo(FIRST)
    second = dpo(model=first.model, tokenizer=None)
    assert second.model is first.model and second.tokenizer is first.tokenizer


def test_an_adapter_that_the_user_turns_off_or_merges_never_counts_wrongly(first_run, tmp_path):
    trainer, trained = dpo(model=first_run, eval_dataset=PAIRS), on_base(first_run / "adapter")
    with trainer.model.disable_adapter():
        assert trainer.evaluate()["margin"] == pytest.approx(margin(make_model(), trained), abs=1e-5)
    trainer.model.merge_adapter()
    with pytest.raises(InvalidHyperparameter, match="unmerge_adapter"):
        trainer.evaluate()
    trainer.save_model(tmp_path)
    torch.testing.assert_close(sums(AutoModelForCausalLM.from_pretrained(tmp_path)), sums(trained), atol=1e-4, rtol=0)


@pytest.mark.parametrize("config", [{"lora_rank": 4}, {"lora_alpha": 1}, {"lora_modules": ["q_proj"]}])
def test_keys_that_contradict_the_adapter_are_refused(config, first_run):
    with pytest.raises(InvalidHyperparameter, match=f"adapter to train further has {next(iter(config))}"):
        dpo(config, model=first_run)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"megatron_config": {"a": 1}, "megatron_core": "own"}, "not plain LoRA: it has megatron_config"),
        ({"init_lora_weights": "pissa"}, "not plain LoRA"),
        ({"r": 3}, "does not fit"),
        ({"target_modules": ["q_proj"]}, "does not fit"),
        ({"base_model_name_or_path": ""}, "names no base model"),
        ({"base_model_name_or_path": "./gone"}, "base of the adapter .* ./gone.*give the merged model"),
        ({"base_model_name_or_path": "./adapter"}, "an adapter too"),
        ({"base_model_name_or_path": "./custom"}, "Cannot load the base"),
        ({"base_model_name_or_path": "./other"}, "trained on other weights"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_and_runs_no_code(changes, message, first_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    edit(shutil.copytree(first_run / "adapter", tmp_path / "adapter"), **changes)
    shutil.copytree(first_run / "model", "other")
    (tmp_path / "custom").mkdir()
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "custom/config.json").write_text(json.dumps(config))
    for file in ("own.py", "custom/own.py"):
        (tmp_path / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises((CheckpointError, InvalidHyperparameter), match=message):
        dpo(model="adapter")
    assert not (tmp_path / "ran").exists()


def test_an_adapter_of_pefts_own_is_taken_with_its_scaling(model_folder, tmp_path):
    lora = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], use_rslora=True, rank_pattern={"up_proj": 3})
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), lora)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.constant_(weight, 0.1)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(dpo(model=tmp_path, tokenizer=None)._reference, sums(model), atol=1e-4, rtol=0)
    with pytest.raises(InvalidHyperparameter, match="not an inner linear layer"):
        dpo(model=get_peft_model(make_model(), LoraConfig(r=2, target_modules=["embed_tokens"])))


def test_the_adapter_of_a_mixture_of_experts_loads_on_the_same_layers(tmp_path):
    make_model("qwen2_moe", num_hidden_layers=3).save_pretrained(tmp_path / "base")
    first = dpo(model=tmp_path / "base")
    first.train(1)
    first.save_model(tmp_path / "adapter", merge=False)
    by_peft = PeftModel.from_pretrained(make_model("qwen2_moe", num_hidden_layers=3), tmp_path / "adapter")
    for loaded in (dpo(model=tmp_path / "adapter").model, by_peft):
        torch.testing.assert_close(loaded.state_dict(), first.model.state_dict(), atol=0, rtol=0)


def test_an_adapter_with_only_pefts_files_takes_its_tokenizer_and_its_check_from_its_run(first_run, tmp_path):
    adapter = shutil.copytree(first_run, tmp_path / "run") / "adapter"
    for file in [file for file in adapter.iterdir() if not file.name.startswith("adapter_")]:
        file.unlink()
    assert dpo(model=adapter, tokenizer=None).tokenizer.chat_template == TEMPLATE + " "
    edit(adapter, base_model_name_or_path=str(first_run / "model"))
    with pytest.raises(CheckpointError, match="trained on other weights"):
        dpo(model=adapter)


def test_a_run_that_went_past_its_model_and_was_stopped_is_refused(first_run, model_folder, tmp_path):
    def fail(*_):
        raise ZeroDivisionError

    run = shutil.copytree(first_run, tmp_path / "run")
    trainer = dpo(FIRST, model=model_folder, log_dir=run, resume=True)
    trainer._run.export = fail
    with pytest.raises(ZeroDivisionError):
        trainer.train(1)
    with pytest.raises(CheckpointError, match=r"is of step 3, but .* of step 2\. Resume"):
        dpo(model=run)
    torch.testing.assert_close(sums(dpo(model=run / "adapter").model), sums(on_base(first_run / "adapter")))
    with pytest.warns(UserWarning, match="ended at step 3"):
        dpo(FIRST, model=model_folder, log_dir=run, resume=True).train()
    torch.testing.assert_close(sums(dpo(model=run).model), sums(trainer.model))


def test_a_run_never_replaces_what_it_loads(first_run, tmp_path):
    run = shutil.copytree(first_run, tmp_path / "run")
    for options in ({"model": run}, {"reference_model": run / "model"}):
        with pytest.raises(CheckpointError, match="starts from"):
            dpo(log_dir=run, overwrite=True, **options)


def test_a_separate_reference_is_used_and_checked_on_resume(first_run, tmp_path):
    trainer = dpo(reference_model=first_run, log_dir=tmp_path)
    expected = margin(make_model(), on_base(first_run / "adapter"))
    assert trainer.train(1)["margin"] == pytest.approx(expected, abs=1e-5)
    assert dpo(reference_model=first_run / "adapter", log_dir=tmp_path, resume=True).num_steps == 1
    for other in (None, make_model()):
        with pytest.raises(CheckpointError, match="another reference_model"):
            dpo(reference_model=other, log_dir=tmp_path, resume=True)

    trainer, reply = grpo(reference_model=make_model("gpt2")), Reply(ids("a b"), ids("yes 1"))
    assert trainer.train(1)["kl"] > 1e-3
    expected = plain_log_probs(make_model("gpt2"), reply.prompt, reply.tokens)
    torch.testing.assert_close(trainer._policy.reference_log_probs([reply])[0], expected)


def test_a_reference_that_cannot_serve_is_refused(model_folder, tmp_path):
    other = shutil.copytree(model_folder, tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"yes"', '"oui"'))
    for reference in (other, make_model(vocab_size=20)):
        with pytest.raises(InvalidHyperparameter, match="the model's vocabulary"):
            dpo(reference_model=reference)
    with pytest.raises(InvalidHyperparameter, match="shares weights"):
        dpo(model=(model := make_model()), reference_model=model)
    with pytest.raises(InvalidHyperparameter, match="would go unused"):
        grpo({"beta": 0}, reference_model=model)


def with_routers():
    """As Llama 4 and PhiMoE, AFMoE, and Hunyuan have them."""
    model = make_model()
    mlp = model.model.layers[0].mlp
    mlp.router, mlp.gate = type("Router", (torch.nn.Linear,), {})(16, 2), torch.nn.Linear(16, 2)
    model.model.layers[1].mlp.gate = torch.nn.ModuleDict({"wg": torch.nn.Linear(16, 2)})
    return model


def test_routers_are_left_alone_unless_named():
    model = with_routers()
    assert layers_to_adapt(model, None) == layers_to_adapt(make_model(), None)
    assert "model.layers.0.mlp.gate_proj" in layers_to_adapt(model, None)
    assert layers_to_adapt(model, ["gate"]) == ["model.layers.0.mlp.gate"]
    with pytest.raises(InvalidHyperparameter, match="names 'router'"):
        layers_to_adapt(model, ["router"])


def test_a_resumed_run_keeps_the_layers_that_it_adapted(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("canter.llm.adapters.layers_to_adapt", lambda *_: ["model.layers.0.mlp.up_proj"])
        dpo(log_dir=tmp_path).train(1)
    assert len(dpo(log_dir=tmp_path, resume=True)._policy.weights) == 2


def test_a_generation_config_that_transformers_would_not_save_is_saved_as_it_was(tmp_path):
    model = make_model()
    model.generation_config.top_p, model.generation_config.temperature = 0.9, 0.6
    with pytest.raises(ValueError, match="top_p"):
        model.generation_config.save_pretrained(tmp_path / "refused")
    dpo(model=model).save_model(tmp_path / "model")
    saved = GenerationConfig.from_pretrained(tmp_path / "model")
    assert (saved.top_p, saved.temperature, bool(saved.do_sample)) == (0.9, 0.6, False)
