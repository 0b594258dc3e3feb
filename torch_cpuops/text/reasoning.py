"""How a model sets its reasoning apart from its answer."""

from typing import Any, NamedTuple


class Marks(NamedTuple):
    opening: str
    closing: str
    skipping: str = ""  # starts an answer that has no reasoning


THINK = Marks("<think>", "</think>")
_FINAL = "<|channel|>final<|message|>"
_OTHERS = (
    Marks("[THINK]", "[/THINK]"),  # Mistral
    Marks("<|channel>thought", "<channel|>"),  # Gemma 4
    Marks(
        "<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{_FINAL}", _FINAL
    ),  # gpt-oss
)


def template_source(tokenizer: Any) -> str:
    """Of all the file's templates."""
    templates = tokenizer.chat_template or ""
    return templates if isinstance(templates, str) else "".join(templates.values())


def reasoning_marks(tokenizer: Any) -> Marks:
    template = template_source(tokenizer)
    return next((marks for marks in _OTHERS if marks.opening in template), THINK)


def as_message(answer: str, marks: Marks) -> dict[str, str]:
    """Reasoning goes in a field of its own, which the template keeps or drops as it was trained."""
    if not answer.lstrip().startswith(marks.opening):
        return {"role": "assistant", "content": answer.removeprefix(marks.skipping)}
    reasoning, _, content = answer.partition(marks.opening)[2].partition(marks.closing)
    return {
        "role": "assistant",
        "content": content.lstrip("\n"),
        "reasoning_content": reasoning.strip("\n"),
    }
