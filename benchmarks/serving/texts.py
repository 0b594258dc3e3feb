"""What the clients ask."""

_TOPICS = (
    *("how bread rises", "the water cycle", "why the sky is blue", "how a bicycle stays upright"),
    *("the history of the printing press", "how bees find flowers", "what causes the tides"),
    "how a city gets its drinking water",
)
QUESTIONS = [f"Write a long essay for students about {topic}." for topic in _TOPICS]

_LETTER = (
    "Dear neighbours, the library on Mill Street will close for repairs on Monday and open again "
    "three weeks later. During that time you can return books at the town hall, where a red box "
    "stands beside the main door. Nobody will be fined for a late return. The reading group for "
    "children moves to the school gym, and keeps its usual hour. We are replacing the roof, the "
    "heating and most of the windows, so please keep away from the scaffolding. If you need a "
    "particular title urgently, call Marta at the front desk and she will order it from the "
    "county. Thank you for your patience, and we hope to see you at the opening party."
)
COPY = f'{_LETTER}\n\nRepeat the text above word for word, but write "Friday" for "Monday".'

RECORDS = "Invent six people, with name, age, city and hobby for each. Answer in JSON."
_PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "city": {"type": "string"},
    "hobby": {"type": "string"},
}
SCHEMA = {
    "type": "array",
    "minItems": 6,
    "items": {
        "type": "object",
        "properties": _PERSON,
        "required": [*_PERSON],
        "additionalProperties": False,
    },
}


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]
