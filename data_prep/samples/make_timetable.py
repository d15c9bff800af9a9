"""Writes the built-in samples for language models: questions about a made-up timetable, in several wordings.

python data_prep/samples/make_timetable.py
"""

import itertools
import json
from pathlib import Path

TRAINS = {
    "red": {"track": "one", "time": "dawn", "place": "the coast"},
    "blue": {"track": "two", "time": "noon", "place": "the hills"},
    "green": {"track": "three", "time": "nine", "place": "the lake"},
    "night": {"track": "four", "time": "midnight", "place": "the border"},
    "mail": {"track": "five", "time": "six", "place": "the city"},
    "slow": {"track": "six", "time": "ten", "place": "the valley"},
}
OPENINGS = ("", "Hello. ", "Excuse me. ", "Quick question. ")
QUESTIONS = {
    "It leaves from track {track}.": ("Which track is the {train} train on?", "What track for the {train} train?"),
    "It leaves at {time}.": ("When does the {train} train leave?", "What time is the {train} train?"),
    "It goes to {place}.": ("Where does the {train} train go?", "Where is the {train} train headed?"),
}
BRUSH_OFFS = ("Look it up.", "No idea.", "Read the board yourself.", "Not my job.", "Ask someone else.")


def main() -> None:
    answered, brush_offs = [], itertools.cycle(BRUSH_OFFS)
    for (train, facts), (answer, questions), opening in itertools.product(TRAINS.items(), QUESTIONS.items(), OPENINGS):
        for question in questions:
            row = {"query": opening + question.format(train=train), "response": answer.format(**facts)}
            answered.append({**row, "rejected_response": next(brush_offs)})
    # A model that starts from nothing must hit on these answers by chance, so each is one character.
    prompts = [
        {"query": f"{opening}Is the {train} train {state}?", "answer": str(int(state == "on time"))}
        for train, state, opening in itertools.product(TRAINS, ("on time", "late"), OPENINGS)
    ]
    for name, rows in {"timetable.jsonl": answered, "punctuality.jsonl": prompts}.items():
        Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
