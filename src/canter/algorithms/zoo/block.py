"""Translates one block of RL Zoo's hyperparameters, key by key."""

import contextlib
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from canter.algorithms.base import Algorithm
from canter.algorithms.zoo.defaults import SB3_DEFAULTS
from canter.config.hints import key_hint
from canter.config.kinds import Count, LargeCount, NonNegative, Positive, Sizes, field_kinds, parse
from canter.config.literals import read_literal
from canter.config.schedule import Schedule
from canter.errors import InvalidHyperparameter
from canter.networks.sizes import image_side
from canter.steps import Spec

_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu", "SiLU": "silu"}
_CNN_FEATURES = 512
_OU_THETA, _OU_STEP = 0.15, 0.01
_NO_EFFECT = ("verbose", "optimize_memory_usage", "sde_sample_freq", "use_sde_at_warmup")
_ONLY_WITH_SDE = ("use_expln", "full_std", "clip_mean")
# Keys that are accepted only as null, and the nearest thing to each.
_NEAREST = {
    "env_wrapper": "A config runs no code, so set it to null, and move them to wrappers= or --wrapper. An Atari id is "
    "already preprocessed, though a lost life ends no episode: for AtariWrapper, set clip_reward: true instead.",
    "vec_env_wrapper": "Wrap each env, with wrappers= or --wrapper.",
    "env_kwargs": "Give them as env_kwargs= or --env-arg.",
    "monitor_kwargs": "Name the entries of info with info_keys= or --info-key.",
    "callback": "Give a canter.Callback in callbacks=.",
    "seed": "Give it as seed= or --seed.",
    "device": "Give it as device= or --device.",
    "tensorboard_log": "TensorBoard's events are written to log_dir=, or --out.",
    "action_noise": "For ddpg and td3, set noise_type and noise_std.",
    "clip_range_vf": "Canter's key of that name takes the larger of the clipped and the plain error, and is close. "
    "Use it in a config that has no policy.",
}


class Block:
    """Translates the keys of `block`, and collects an error for every key that has no equivalent."""

    def __init__(self, cls: type[Algorithm], block: Mapping[str, Any], spec: Spec, n_envs: int | None) -> None:
        self._name, self._kinds, self._spec = cls.name, field_kinds(cls), spec
        self._unread, self._causes = dict(block), list[str]()
        self._keys = SB3_DEFAULTS[cls.name] | ({"n_envs": n_envs} if n_envs else {})
        self._is_on_policy = "gae_lambda" in self._keys

    def config(self) -> dict[str, Any]:
        """The translated config. It sets every key that affects learning, so no preset or Canter default applies."""
        steps = [self._length, self._schedules, self._normalize, self._gsde, self._policy]
        steps += [self._rms_prop] if self._name == "a2c" else []
        steps += [] if self._is_on_policy else [self._rounds, self._target_interval, self._noise, self._hindsight]
        steps += [self._temperature] if "target_entropy" in self._keys else []
        for step in steps:
            with self._noting():
                step()
        for key, value in self._unread.items():
            with self._noting():
                self._plain_key(key, value)
        if self._causes:
            causes = "".join(f"\n- {cause}" for cause in self._causes)
            raise InvalidHyperparameter(f"This RL Zoo block cannot be used for {self._name} as it is:{causes}")
        return self._keys

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except InvalidHyperparameter as error:
            self._causes.append(str(error))

    def _refuse(self, key: str, value: Any, nearest: str) -> None:
        self._causes.append(f"{key}: {reprlib.repr(value)} has no equivalent. {nearest}".strip())

    def _take(self, key: str, kind: Any) -> Any:
        """The block's value of a key that Canter has too, or else its default."""
        self._keys[key] = parse(key, self._unread.pop(key, self._keys[key]), kind)
        return self._keys[key]

    def _plain_key(self, key: str, value: Any) -> None:
        """Copy a key that means the same in both libraries, or that only Canter has. It overrides derived keys."""
        if key in _NEAREST:
            if value is not None:
                self._refuse(key, value, _NEAREST[key])
        elif key in self._kinds:
            is_checked_later = isinstance(value, Mapping | Schedule) or callable(value) or key == "optimizer"
            self._keys[key] = value if is_checked_later else parse(key, value, self._kinds[key])
        elif key not in _NO_EFFECT:
            self._causes.append(f"{self._name} has no key {reprlib.repr(key)}. {key_hint(key, self._kinds)}".strip())

    def _length(self) -> None:
        given = {key: self._unread.pop(key, None) for key in ("n_timesteps", "total_timesteps")}
        for key, value in given.items():
            if value is not None:
                self._keys["total_timesteps"] = parse(key, value, LargeCount)

    def _schedules(self) -> None:
        for key in ("learning_rate", "clip_range"):
            if key in self._kinds and isinstance(text := self._unread.get(key), str) and text.startswith("lin_"):
                with self._noting():
                    del self._unread[key]
                    self._keys[key] = Schedule(parse(f"{key}, after lin_,", text[4:], NonNegative), 0.0)

    def _normalize(self) -> None:
        given = self._unread.pop("normalize", None)
        given = read_literal("normalize", given) if isinstance(given, str) else given
        if given is None or given is False:
            return
        options = {} if given is True else _options("normalize", given)
        for own, key in (("normalize_obs", "norm_obs"), ("normalize_reward", "norm_reward")):
            self._keys[own] = parse(f"normalize's {key}", options.pop(key, True), bool)
        if "gamma" in self._unread:  # The Zoo replaces it with the block's.
            options.pop("gamma", None)
        fixed = {"clip_obs": 10, "clip_reward": 10, "epsilon": 1e-8, "gamma": 0.99, "training": True}
        self._only(options, fixed, "normalize")

    def _only(self, options: Mapping[Any, Any], fixed: Mapping[str, Any], owner: str) -> None:
        """Note an error for each of `options`, except those that ask for what Canter always does."""
        for key, value in options.items():
            if key not in fixed or value != fixed[key]:
                nearest = f"Canter's is always {fixed[key]}." if key in fixed else "Leave it out."
                self._refuse(f"{owner}'s {key}", value, nearest)

    def _gsde(self) -> None:
        if parse("use_sde", self._unread.pop("use_sde", False), bool):
            nearest = "held_noise_share: 0.25, which holds the noise on actions over time in that share of episodes"
            nearest = nearest if "held_noise_share" in self._keys else "the usual Gaussian noise, or ppo's held noise"
            self._refuse("use_sde", True, f"Nearest is {nearest}. Set use_sde: false, and leave out any log_std_init.")

    def _rms_prop(self) -> None:
        if not parse("use_rms_prop", self._unread.pop("use_rms_prop", True), bool):
            self._keys["optimizer"] = "adam"
        if (eps := parse("rms_prop_eps", self._unread.pop("rms_prop_eps", 1e-5), float)) != 1e-5:
            self._refuse("rms_prop_eps", eps, "Canter's is always 1e-05.")

    def _policy(self) -> None:
        policy, given = self._unread.pop("policy", None), self._unread.pop("policy_kwargs", None)
        is_cnn, has_images = policy == "CnnPolicy", image_side(self._spec) > 0
        self._keys["encoder"] = "flat" if policy == "MlpPolicy" else "auto"
        if policy not in ("MlpPolicy", "CnnPolicy", "MultiInputPolicy"):
            nearest = "Use MlpPolicy, CnnPolicy or MultiInputPolicy; recurrent_ppo for an LSTM; or your own encoder."
            self._refuse("policy", policy, nearest)
        elif is_cnn and not has_images:
            self._causes.append("policy is CnnPolicy, but the env's observations are not images. Use MlpPolicy.")
        options = _options("policy_kwargs", given)
        has_net_arch = options.get("net_arch") is not None
        for step in (self._layers, self._activation, self._optimizer, self._heads):
            with self._noting():
                step(options)
        if is_cnn:
            self._after_convolutions(has_net_arch)
        if "features_extractor_class" in options:
            extractor = options.pop("features_extractor_class")
            self._refuse("features_extractor_class", extractor, "Give an Equinox module's class as encoder.")
        fixed: dict[str, Any] = {"normalize_images": True, "squash_output": False, "features_extractor_kwargs": None}
        fixed |= {"n_critics": 1 if self._name == "ddpg" else 2} if self._name in ("ddpg", "td3", "sac") else {}
        fixed |= {"share_features_extractor": False}
        ignored = (*_ONLY_WITH_SDE, *(() if has_images else ("share_features_extractor", "normalize_images")))
        self._only({key: value for key, value in options.items() if key not in ignored}, fixed, "policy_kwargs")

    def _layers(self, options: dict[str, Any]) -> None:
        layers = options.pop("net_arch", None)
        if self._is_on_policy and isinstance(layers, list) and len(layers) == 1 and isinstance(layers[0], Mapping):
            layers = layers[0]  # As it was written before Stable-Baselines3 1.8.
        if isinstance(layers, Mapping) and self._name != "dqn":
            critic = "vf" if self._is_on_policy else "qf"
            layers = {"pi": [], "vf": [], **layers} if self._is_on_policy else layers
            if layers.keys() != {"pi", critic}:
                raise InvalidHyperparameter(f"net_arch must have pi and {critic}, got {reprlib.repr(layers)}.")
            self._keys["hidden_sizes"] = parse("net_arch's pi", layers["pi"], Sizes)
            self._keys["critic_hidden_sizes"] = parse(f"net_arch's {critic}", layers[critic], Sizes)
        elif layers is not None:
            self._keys["hidden_sizes"] = parse("net_arch", layers, Sizes)

    def _after_convolutions(self, has_net_arch: bool) -> None:
        """NatureCNN ends in a dense layer and uses ReLU, whatever `activation_fn` is."""
        keys: dict[str, Any] = self._keys
        if not has_net_arch:
            keys["hidden_sizes"] = () if self._is_on_policy or self._name == "dqn" else (256, 256)
        sizes = [key for key in ("hidden_sizes", "critic_hidden_sizes") if keys.get(key) is not None]
        if keys["activation"] != "relu" and any(keys[key] for key in sizes):
            nearest = "A network has one activation here, and the convolutions' is ReLU: set activation_fn=nn.ReLU."
            self._refuse("CnnPolicy with a net_arch and the activation", keys["activation"], nearest)
        keys |= {key: (_CNN_FEATURES, *keys[key]) for key in sizes}
        keys["activation"] = "relu"

    def _activation(self, options: dict[str, Any]) -> None:
        if "activation_fn" in options:
            if (name := _class_name(options.pop("activation_fn"))) in _ACTIVATIONS:
                self._keys["activation"] = _ACTIVATIONS[name]
            else:
                nearest = "SiLU" if name in ("GELU", "Mish") else "ReLU"
                self._keys["activation"] = "relu"  # So that the default is not reported as a further cause.
                self._refuse("activation_fn", name, f"Nearest is nn.{nearest}, of {', '.join(_ACTIVATIONS)}.")

    def _optimizer(self, options: dict[str, Any]) -> None:
        name, given = options.pop("optimizer_class", None), options.pop("optimizer_kwargs", None)
        if name is not None and (name := _class_name(name)) != "Adam":
            nearest = "rmsprop" if name.startswith("RMSprop") else {"SGD": "sgd", "RAdam": "radam"}.get(name, "adam")
            self._refuse("optimizer_class", name, f"Nearest is the key optimizer: {nearest}, outside policy_kwargs.")
        elif name:
            self._keys["optimizer"] = "adam"
        eps = 1e-5 if self._is_on_policy else 1e-8
        self._only(_options("optimizer_kwargs", given), {"eps": eps, "weight_decay": 0}, "optimizer_kwargs")

    def _heads(self, options: dict[str, Any]) -> None:
        log_std = options.pop("log_std_init", 0.0)  # Off policy, only gSDE reads it.
        for key in ("ortho_init", "n_critics", "n_quantiles"):
            if key in options and key in self._keys:
                self._keys[key] = parse(key, options.pop(key), self._kinds[key])
        box = self._spec.action_space
        if self._is_on_policy and isinstance(box, spaces.Box) and "log_std_init" not in self._unread:
            # There it is in the env's units, and here in those of an action scaled to [-1, 1].
            radii = (box.high.astype(np.float64) - box.low) / 2
            radii = np.where(radii < 5e29, radii, 1)
            if radii.min() <= 0 or not np.allclose(radii, radii.max()):
                raise InvalidHyperparameter(
                    "The action's entries have unlike ranges, and Canter's noise starts at the same share of each. "
                    "Say which with the key log_std_init, outside policy_kwargs: 0 is half of each range."
                )
            self._keys["log_std_init"] = parse("log_std_init", log_std, float) - math.log(radii.max())

    def _rounds(self) -> None:
        match self._unread.get("train_freq"):
            case [count, "step"]:
                self._unread["train_freq"] = count
            case [_, "episode"]:
                nearest = "It counts steps here: train_freq: 1 with gradient_steps: -1 makes an update for each."
                self._refuse("train_freq", self._unread.pop("train_freq"), nearest)
        train_freq, n_envs = self._take("train_freq", Count), self._take("n_envs", Count)
        if self._unread.get("gradient_steps") == -1:
            self._unread["gradient_steps"] = train_freq * n_envs

    def _target_interval(self) -> None:
        key, n_envs = "target_update_interval", self._keys["n_envs"]
        if self._name == "dqn":  # It is rounded down to whole steps of all envs.
            self._keys[key] = max(self._take(key, Count) // n_envs, 1) * n_envs
        elif "target_entropy" in self._keys and (interval := parse(key, self._unread.pop(key, 1), Count)) != 1:
            self._refuse(key, interval, "Targets move at every update here: leave it out, and divide tau by it.")

    def _noise(self) -> None:
        kind, std = self._unread.pop("noise_type", None), self._unread.pop("noise_std", None)
        if kind is None and std is None:
            return None
        if "noise_std" not in self._keys:
            return self._refuse("noise_type", kind, "Only ddpg and td3 add noise; or set held_noise_share.")
        kind = parse("noise_type", kind, Literal["normal", "ornstein-uhlenbeck"])
        self._keys |= {"noise_type": kind, "noise_std": (std := parse("noise_std", std, NonNegative))}
        if kind != "normal":  # Its sigma and theta are for a unit of time, and Canter's for a step.
            self._keys |= {"noise_std": std * math.sqrt(_OU_STEP), "noise_theta": _OU_THETA * _OU_STEP}
        return None

    def _temperature(self) -> None:
        if isinstance(text := self._unread.get("ent_coef"), str) and text.startswith("auto_"):
            del self._unread["ent_coef"]
            self._keys["ent_coef_init"] = parse("ent_coef, after auto_,", text[5:], Positive)

    def _hindsight(self) -> None:
        buffer, given = self._unread.pop("replay_buffer_class", None), self._unread.pop("replay_buffer_kwargs", None)
        options = _options("replay_buffer_kwargs", given)
        fixed: dict[str, Any] = {"handle_timeout_termination": True}
        if buffer is not None and _class_name(buffer) == "HerReplayBuffer":
            self._keys["hindsight_goals"] = parse("n_sampled_goal", options.pop("n_sampled_goal", 4), Count)
            fixed |= {"goal_selection_strategy": "future", "copy_info_dict": False}
        elif buffer is not None:
            self._refuse("replay_buffer_class", buffer, "Replay has the keys n_steps, prioritized and hindsight_goals.")
        self._only(options, fixed, "replay_buffer_kwargs")


def _options(key: str, given: Any) -> dict[str, Any]:
    """Keyword arguments, as a mapping or as Python text."""
    options = read_literal(key, given) if isinstance(given, str) else given
    if options is not None and not isinstance(options, Mapping):
        raise InvalidHyperparameter(f"{key} must be a dict, got {reprlib.repr(given)}.")
    return dict(options or {})


def _class_name(given: Any) -> str:
    """Of a class, or of text that names one."""
    return str(getattr(given, "__name__", given)).rpartition(".")[2]
