"""GSM8K's checker: the final number of an answer has to equal the reference's."""

import operator
import re
from fractions import Fraction

from llama_small.evaluation.tasks.task import LONGEST_ANSWER, MARK, Task
from llama_small.reading.formats.records import RecordError

NUMBER = r"([-\u2212]?)\$?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+|/\d+)?|\.\d+)"
DECORATION = r"(?:[\s:*$]|\\[$(\[]|\\boxed\{){0,20}"
WORKING = r"(?:(?:[-+*/x\u00d7\u00f7\d$() =]|[.,](?=\d)){1,80}=[ $]*)?"  # "The answer is 3 * 6 = 18"
MARKED_NUMBER = re.compile(MARK + DECORATION + WORKING + NUMBER, re.IGNORECASE)


def final_number(text: str) -> Fraction | None:
    """The last one that is marked as the answer, or a number that is the whole text."""
    marked = MARKED_NUMBER.findall(f"#### {text}" if re.fullmatch(NUMBER, text.strip().rstrip(".")) else text)
    sign, digits = marked[-1] if marked else ("", "")
    digits = digits.replace(",", "")
    if not 0 < len(digits) <= LONGEST_ANSWER or re.search("/0+$", digits):
        return None
    return Fraction(digits) * (-1 if sign else 1)


def reference_number(question: str, answer: str) -> Fraction:
    number = final_number(answer)
    if number is None:
        raise RecordError('its answer has no final number, marked "#### N" or "The answer is N"')
    return number


TASK = Task(reference_number, final_number, operator.eq)
