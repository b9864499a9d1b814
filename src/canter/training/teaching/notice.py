"""What a new student says of its teacher."""

from canter.runs.progress import say
from canter.training.checkpoint.file import Header
from canter.training.run_envs import env_label, is_same_env


def tell_of_other_env(student: Header) -> None:
    """In another env, observations of the same shapes may mean something else, which no check can see."""
    teacher = student.teacher_header
    if teacher and teacher.env_name and not is_same_env(teacher, student.env_name, student.env_variant):
        was, now = (env_label(x.env_name, x.env_variant) for x in (teacher, student))
        say(f"The teacher learned in {was}, and teaches in {now}. What it reads must mean the same in both.")
