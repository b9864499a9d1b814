"""Action distributions for NumPy, PyTorch and JAX, differentiable in the last two.

The last axis holds the parameters of one distribution, and any axes before it are a batch. Values are checked only
where they can be read at no cost, so not while they are traced and not on a GPU.
"""

import math

from canter.arrays import Array, Operands, Rng, Scalar, clamp, draw, is_readable, log_softmax, pick, softplus
from canter.errors import DimensionMismatch, InvalidDistribution, InvalidHyperparameter
from canter.primitives import checks

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def _needs_last_axis(name: str, x: Array) -> None:
    if x.ndim == 0 or x.shape[-1] == 0:
        raise DimensionMismatch(f"{name} needs a last axis with at least one entry, got shape {tuple(x.shape)}.")


def _refuse_if(bad: Array, message: str) -> None:
    if is_readable(bad) and bool(bad.any()):
        raise InvalidDistribution(message)


class CategoricalPolicy:
    """A categorical distribution over `n` discrete actions, with an optional action mask.

        probs = softmax(logits / temperature) over the legal actions

    Args:
        logits: The unnormalized log-probabilities, `[..., n]`. Minus infinity makes an action illegal.
        mask: True for the legal actions, `[..., n]`. An illegal action has probability 0 whatever its logit holds, and
            gradients stay finite. None allows all.
        temperature: A positive number that divides the logits. A higher one gives a flatter distribution.

    Raises:
        InvalidDistribution: If a legal action's logit is NaN or plus infinity, or a row has no legal action.
    """

    def __init__(self, logits: Array, *, mask: Array | None = None, temperature: Scalar = 1.0) -> None:
        checks.in_range("temperature", temperature, 0, above=True)
        self._operands = operands = Operands(logits)
        xp, logits = operands.xp, operands.real(logits)
        _needs_last_axis("logits", logits)
        self._allowed = logits != -xp.inf
        if mask is not None:
            mask = operands.flag(mask)
            checks.same_shape(logits=logits, mask=mask)
            self._allowed = self._allowed & mask
        if is_readable(self._allowed):
            _refuse_if(self._allowed & ~xp.isfinite(logits), "logits holds NaN or +inf for an allowed action.")
            _refuse_if(~xp.any(self._allowed, axis=-1), "mask and logits leave a row with no allowed action.")
        # A finite floor, unlike -inf, keeps gradients finite, also in a traced row that allows nothing.
        floor = xp.finfo(logits.dtype).min / 2
        scaled = logits / operands.coefficient(temperature)
        self._logits = xp.where(self._allowed, scaled, floor)
        self._log_probs = log_softmax(self._logits)

    @property
    def probs(self) -> Array:
        """The probability of each action, `[..., n]`."""
        return self._operands.result(self._operands.xp.exp(self._log_probs))

    def sample(self, rng: Rng) -> Array:
        """Samples one action for each row, by the Gumbel-max trick.

        Args:
            rng: An `RlHandle`, a NumPy or PyTorch generator, or a JAX key. Under `jax.jit` it must be a key.

        Returns:
            The actions, integers `[...]` from 0 to `n - 1`.
        """
        xp = self._operands.xp
        uniform = xp.clip(draw("uniform", rng, self._logits), xp.finfo(self._logits.dtype).tiny, None)
        return xp.argmax(self._log_probs - xp.log(-xp.log(uniform)), axis=-1)

    def sample_and_log_prob(self, rng: Rng) -> tuple[Array, Array]:
        """Samples one action for each row, and computes its log-probability.

        Args:
            rng: An `RlHandle`, a NumPy or PyTorch generator, or a JAX key. Under `jax.jit` it must be a key.

        Returns:
            `(action, log_prob)`, both `[...]`.
        """
        action = self.sample(rng)
        return action, self._operands.result(pick(self._log_probs, action))

    def log_prob(self, action: Array) -> Array:
        """Computes the log-probability of given actions.

        Args:
            action: The actions, whole numbers `[...]` from 0 to `n - 1`.

        Returns:
            The log-probabilities, `[...]`, with minus infinity for an illegal action.

        Raises:
            InvalidDistribution: If an action is out of range. When traced or on a GPU, such an action gets minus
                infinity instead.
        """
        operands = self._operands
        xp, action, n = operands.xp, operands.array(action), self._logits.shape[-1]
        checks.same_shape(**{"the batch of logits": self._logits[..., 0]}, action=action)
        if is_readable(action):
            _refuse_if((action < 0) | (action >= n) | (action % 1 != 0), f"action must be a whole number below {n}.")
        # An action out of range picks nothing, and so is not allowed either.
        return operands.result(xp.where(pick(self._allowed, action) > 0, pick(self._log_probs, action), -xp.inf))

    def entropy(self) -> Array:
        """Computes the entropy in nats, `-sum(probs * log(probs))`, as `[...]`."""
        return self._expectation(-self._log_probs)

    def kl(self, other: "CategoricalPolicy") -> Array:
        """Computes the KL divergence KL(self || other).

            kl = sum(probs * (log(probs) - log(other.probs)))

        Args:
            other: A distribution whose logits have the same shape.

        Returns:
            The divergences, `[...]`. One is infinite if `other` masks an action that this distribution allows.
        """
        checks.same_shape(logits=self._logits, other=other._logits)
        xp = self._operands.xp
        finite = self._expectation(xp.where(other._allowed, self._log_probs - other._log_probs, 0))
        return xp.where(xp.any(self._allowed & ~other._allowed, axis=-1), xp.inf, finite)

    def mode(self) -> Array:
        """Returns the most probable legal action of each row, `[...]`: the action to take when acting greedily."""
        return self._operands.xp.argmax(self._logits, axis=-1)

    def _expectation(self, values: Array) -> Array:
        xp = self._operands.xp
        return self._operands.result(xp.sum(xp.exp(self._log_probs) * xp.where(self._allowed, values, 0), axis=-1))


class GaussianPolicy:
    """A diagonal Gaussian distribution over continuous actions, optionally squashed by tanh as in SAC.

        u = mean + exp(log_std) * noise,  where noise ~ N(0, 1)
        action = tanh(u) if squash else u

    Samples are reparameterized, so gradients flow through them to `mean` and `log_std`. For squashing, see appendix C
    of Haarnoja et al. (arXiv:1812.05905).

    Args:
        mean: The mean before any squashing, `[..., dim]`.
        log_std: The log of the standard deviation: `[..., dim]`, `[dim]` or one number.
        squash: Whether to pass samples through tanh, which keeps actions between -1 and 1.
        log_std_bounds: The lowest and the highest `log_std`. A value outside them is clipped, and gets no gradient.

    Raises:
        InvalidDistribution: If `mean` is not finite, or `log_std` is NaN.
    """

    def __init__(
        self,
        mean: Array,
        log_std: Array,
        *,
        squash: bool = False,
        log_std_bounds: tuple[float, float] = (-20.0, 2.0),
    ) -> None:
        checks.in_range("log_std_bounds[1]", log_std_bounds[1], log_std_bounds[0])
        self._operands = operands = Operands(mean, log_std)
        xp, mean, log_std = operands.xp, operands.real(mean), operands.real(log_std)
        _needs_last_axis("mean", mean)
        if tuple(log_std.shape) not in ((), tuple(mean.shape[-1:]), tuple(mean.shape)):
            raise DimensionMismatch(
                f"log_std has shape {tuple(log_std.shape)}, but needs the shape of mean, {tuple(mean.shape)}, "
                f"or ({mean.shape[-1]},) or ()."
            )
        if is_readable(mean) and is_readable(log_std):
            _refuse_if(~xp.isfinite(mean), "mean holds NaN or infinity.")
            _refuse_if(xp.isnan(log_std), "log_std holds NaN.")
        self._mean, self._squash = mean, squash
        self._log_std = xp.broadcast_to(clamp(log_std, *log_std_bounds), mean.shape)

    def sample(self, rng: Rng) -> Array:
        """Samples one action for each row.

        Args:
            rng: An `RlHandle`, a NumPy or PyTorch generator, or a JAX key. Under `jax.jit` it must be a key.

        Returns:
            The actions, `[..., dim]`, through which gradients flow.
        """
        return self._action(self._shift(draw("normal", rng, self._mean)))

    def sample_and_log_prob(self, rng: Rng) -> tuple[Array, Array]:
        """Samples one action for each row, and computes its log-probability.

        With `squash`, prefer this to `sample` followed by `log_prob`: it stays exact where tanh has rounded to 1.

        Args:
            rng: An `RlHandle`, a NumPy or PyTorch generator, or a JAX key. Under `jax.jit` it must be a key.

        Returns:
            `(action, log_prob)`, as `[..., dim]` and `[...]`. Gradients flow through both.
        """
        noise = draw("normal", rng, self._mean)
        pre_tanh = self._shift(noise)
        return self._action(pre_tanh), self._log_prob(noise, pre_tanh)

    def log_prob(self, action: Array, *, pre_tanh: Array | None = None) -> Array:
        """Computes the log-density of given actions, summed over the action's dimensions.

            log_prob = sum(-0.5 * ((u - mean) / exp(log_std))**2 - log_std - 0.5 * log(2 * pi))

        `u` is the action. With `squash`, `u` is the action before tanh, and `sum(log(1 - tanh(u)**2))` is subtracted.

        Args:
            action: The actions, `[..., dim]`.
            pre_tanh: With `squash`, the actions before tanh, `[..., dim]`. Pass them if you have them, because tanh
                cannot be inverted accurately near -1 and 1.

        Returns:
            The log-densities, `[...]`.

        Raises:
            InvalidDistribution: If the distribution is squashed and an action lies outside [-1, 1].
        """
        operands = self._operands
        xp, action = operands.xp, operands.real(action)
        pre_tanh = None if pre_tanh is None else operands.real(pre_tanh)
        checks.same_shape(mean=self._mean, action=action, pre_tanh=pre_tanh)
        if not self._squash:
            pre_tanh = action
        elif pre_tanh is None:
            if is_readable(action):
                _refuse_if(xp.abs(action) > 1, "action must lie in [-1, 1] for a squashed Gaussian.")
            edge = 1 - float(xp.finfo(xp.float32).eps)
            pre_tanh = xp.atanh(clamp(action, -edge, edge))
        return self._log_prob((pre_tanh - self._mean) * xp.exp(-self._log_std), pre_tanh)

    def entropy(self, rng: Rng | None = None) -> Array:
        """Computes the entropy in nats, summed over the action's dimensions.

            entropy = sum(log_std + 0.5 * log(2 * pi * e))

        A squashed Gaussian's entropy has no closed form. It is estimated by adding `sum(log(1 - tanh(u)**2))` for one
        sample `u`.

        Args:
            rng: The source of that sample, as in `sample`. It is required with `squash`, and otherwise ignored.

        Returns:
            The entropies, `[...]`.
        """
        entropies = self._log_std + (0.5 + _HALF_LOG_2PI)
        if self._squash:
            if rng is None:
                raise InvalidHyperparameter(
                    "A squashed Gaussian's entropy is estimated from a sample, so it needs rng."
                )
            entropies = entropies + _log_tanh_slope(self._shift(draw("normal", rng, self._mean)))
        return self._sum(entropies)

    def kl(self, other: "GaussianPolicy") -> Array:
        """Computes the KL divergence KL(self || other), which is exact with or without squashing.

            kl = sum(log(other.std / std) + (std**2 + (mean - other.mean)**2) / (2 * other.std**2) - 0.5)

        Args:
            other: A Gaussian with the same shape and the same `squash`.

        Returns:
            The divergences, `[...]`.
        """
        checks.same_shape(mean=self._mean, other=other._mean)
        if self._squash != other._squash:
            raise InvalidDistribution("kl needs two squashed Gaussians or two plain ones, got one of each.")
        xp, log_scale = self._operands.xp, self._log_std - other._log_std
        distance = (self._mean - other._mean) * xp.exp(-other._log_std)
        return self._sum(0.5 * (xp.expm1(2 * log_scale) + distance * distance) - log_scale)

    def mode(self) -> Array:
        """Returns the deterministic action, `[..., dim]`: the mean, or with `squash` its tanh."""
        return self._action(self._mean)

    def _shift(self, noise: Array) -> Array:
        return self._mean + self._operands.xp.exp(self._log_std) * noise

    def _action(self, pre_tanh: Array) -> Array:
        return self._operands.result(self._operands.xp.tanh(pre_tanh) if self._squash else pre_tanh)

    def _log_prob(self, noise: Array, pre_tanh: Array) -> Array:
        densities = -0.5 * noise * noise - self._log_std - _HALF_LOG_2PI
        return self._sum(densities - _log_tanh_slope(pre_tanh) if self._squash else densities)

    def _sum(self, x: Array) -> Array:
        return self._operands.result(self._operands.xp.sum(x, axis=-1))


def _log_tanh_slope(x: Array) -> Array:
    """log(1 - tanh(x)^2), in a form that stays exact where tanh has rounded to 1."""
    return 2 * (math.log(2) - x - softplus(-2 * x))
