import re

import pytest

from canter import InvalidHyperparameter, Schedule, Trainer
from canter.algorithms import CrossQ
from canter.algorithms.registry import ALGORITHMS, configure
from canter.config.hints import key_hint
from canter.config.kinds import check_keys, field_kinds
from canter.training.checkpoint.algorithm import retuned, stored_algorithm
from canter.training.checkpoint.file import CHECKPOINT_FILE
from tests.support import ROOT

# The arguments of Stable-Baselines3 2.9's algorithms, policies, noises and VecNormalize; then what each other adds.
SB3 = """
_init_setup_model action_noise action_space activation_fn base_noise batch_size buffer_size callback clip_mean
clip_obs clip_range clip_range_vf clip_reward copy_info_dict device dt dtype ent_coef env epsilon
exploration_final_eps exploration_fraction exploration_initial_eps features_dim features_extractor
features_extractor_class features_extractor_kwargs full_std gae_lambda gamma goal_selection_strategy gradient_steps
handle_timeout_termination initial_noise learning_rate learning_starts log_interval log_std_init lr_schedule
max_grad_norm mean n_critics n_envs n_epochs n_sampled_goal n_steps net_arch norm_obs norm_obs_keys norm_reward
normalize_advantage normalize_images observation_space optimize_memory_usage optimizer_class optimizer_kwargs
ortho_init policy policy_delay policy_kwargs progress_bar replay_buffer_class replay_buffer_kwargs reset_num_timesteps
rms_prop_eps rollout_buffer_class rollout_buffer_kwargs sde_sample_freq seed share_features_extractor sigma
squash_output stats_window_size target_entropy target_kl target_noise_clip target_policy_noise target_update_interval
tau tb_log_name tensorboard_log theta total_timesteps train_freq training use_expln use_rms_prop use_sde
use_sde_at_warmup venv verbose vf_coef
"""
SB3_CONTRIB = """
alive_bonus_offset async_eval batch_norm batch_norm_eps batch_norm_momentum cg_damping cg_max_steps delta_std
enable_critic_lstm line_search_max_iter line_search_shrinking_factor lstm_hidden_size lstm_kwargs n_critic_updates
n_delta n_eval_episodes n_lstm_layers n_quantiles n_top renorm_warmup_steps shared_lstm sub_sampling_factor
top_quantiles_to_drop_per_net use_masking with_bias zero_policy
"""
RL_ZOO = """
env_wrapper frame_stack max_episode_length model_class n_timesteps noise_std noise_type normalize online_sampling
"""
CLEANRL = """
adv_norm_fullbatch alpha anneal_lr autotune backend beta_clone capture_video clip_coef clip_vloss cuda device_ids
e_auxiliary e_policy end_e env_id exp_name exploration_noise ext_coef gae hf_entity int_coef int_gamma n_atoms
n_aux_grad_accum n_iteration noise_clip norm_adv num_aux_rollouts num_envs num_iterations_obs_norm_init
num_minibatches num_steps policy_frequency policy_lr policy_noise q_lr record_video_step_frequency reward_scaler
rpo_alpha save_model start_e sticky_action target_entropy_scale target_network_frequency torch_deterministic track
train_frequency update_epochs update_frequency update_proportion upload_model v_max v_min v_value wandb_entity
wandb_project_name minibatch_size num_iterations
"""

KEYS = {name: [*field_kinds(cls), "total_timesteps"] for name, cls in ALGORITHMS.items()}


def message(key, name):
    with pytest.raises(InvalidHyperparameter) as refused:
        check_keys({key: 1}, KEYS[name], name)
    return str(refused.value).partition("Choose from")[0]


def hinted(key, name):
    return (found := re.search(r"Did you mean '(\w+)'", message(key, name))) and found[1]


def test_a_key_of_another_library_or_algorithm_leads_only_to_its_equal():
    keys = {*(SB3 + SB3_CONTRIB + RL_ZOO + CLEANRL).split(), *(key for own in KEYS.values() for key in own)}
    hints = {(key, hinted(key, name)) for name in KEYS for key in keys.difference(KEYS[name])}
    assert {f"{key} {hint}" for key, hint in hints if hint} == {
        *("n_timesteps total_timesteps", "num_envs n_envs", "net_arch hidden_sizes", "update_epochs n_epochs"),
        *("norm_obs normalize_obs", "norm_reward normalize_reward", "norm_adv normalize_advantage"),
        *("clip_coef clip_range", "train_frequency train_freq", "target_network_frequency target_update_interval"),
        *("start_e exploration_initial_eps", "end_e exploration_final_eps", "exploration_noise noise_std"),
        *("policy_noise target_policy_noise", "noise_clip target_noise_clip", "policy_frequency policy_delay"),
    }


def test_a_rollouts_length_is_never_sent_to_the_length_of_a_return():
    assert "n_steps" in message("num_steps", "ppo")
    assert "n_steps" not in message("num_steps", "sac") + message("steps", "sac") + message("max_steps", "sac")


@pytest.mark.parametrize(
    ("typed", "key"),
    [("tua", "tau"), ("batchsize", "batch_size"), ("Learning-Rate", "learning_rate"), ("n_env", "n_envs")],
)
def test_a_typo_is_put_right(typed, key):
    assert hinted(typed, "sac") == key


@pytest.mark.parametrize(
    ("algorithm", "keys", "advice"),
    [
        ("crossq", {"batch_norm_momentum": 0.01}, "give 0.99"),
        ("crossq", {"batch_norm_momentum": "1e-1"}, "give 0.9"),
        ("crossq", {"batch_norm_momentum": {"start": 0.1, "end": 0.01}}, "give 0.9"),
        (CrossQ(batch_norm_momentum=0.01), {}, "give 0.99"),
        ("ppo", {"clip_reward": 10.0}, "leave it out and set normalize_reward"),
    ],
)
def test_a_value_that_can_only_be_meant_as_in_stable_baselines3_is_refused(algorithm, keys, advice):
    with pytest.raises(InvalidHyperparameter, match=advice):
        Trainer(algorithm, "Pendulum-v1", keys)


def test_a_momentum_that_rises_from_a_low_start_is_taken():
    assert configure("crossq", {"batch_norm_momentum": Schedule(0, 0.99)}, "", None).batch_norm_momentum.end == 0.99


def test_a_stored_run_keeps_a_value_that_is_now_refused():
    header = CHECKPOINT_FILE.read_header(ROOT / "tests/samples/v2/crossq/checkpoint.safetensors")
    header.config["batch_norm_momentum"] = 0.01
    assert retuned(stored_algorithm(header, None, {}), {"gamma": 0.5}).batch_norm_momentum == 0.01


@pytest.mark.parametrize(("name", "key"), [("ppo", "log_std_init"), ("sac", "ent_coef_init")])
def test_a_schedule_that_would_never_be_followed_is_refused(name, key):
    with pytest.raises(InvalidHyperparameter, match=rf"{key} .* not a schedule"):
        configure(name, {key: Schedule(2, 1)}, "", None)


@pytest.mark.parametrize("key", ["vf_learning_rate", "qf_learning_rate", "q_learning_rate", "pi_learning_rate"])
def test_one_networks_rate_is_no_typo_for_that_of_all(key):
    assert key_hint(key, ["learning_rate"]) == ""
