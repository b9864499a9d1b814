from .builtin.linear_quadratic import LinearQuadraticEnv as LinearQuadraticEnv
from .jax_env import BatchedJaxEnv as BatchedJaxEnv
from .jax_env import JaxEnv as JaxEnv
from .vec_env import Env as Env
from .vec_env import VecEnv as VecEnv
