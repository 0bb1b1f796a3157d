"""The tasks whose answers can be checked, by the names that --task takes."""

from llama_small.evaluation.tasks import game24, gsm8k

TASKS = {"gsm8k": gsm8k.TASK, "game24": game24.TASK}
