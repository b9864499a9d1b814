"""What a new student says of its teacher."""

from canter.runs.progress import say
from canter.training.checkpoint.file import Header
from canter.training.run_envs import differing_envs


def tell_of_other_env(student: Header) -> None:
    """In another env, observations of the same shapes may mean something else, which no check can see."""
    if student.teacher_header and (envs := differing_envs(student.teacher_header, student)):
        was, now = envs
        say(f"The teacher learned in {was}, and teaches in {now}. What it reads must mean the same in both.")
