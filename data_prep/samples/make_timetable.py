"""Writes the built-in sample for language models: questions about a made-up timetable, in several wordings.

python data_prep/samples/make_timetable.py
"""

import json
from pathlib import Path

TRAINS = {
    "red": ("one", "dawn", "the coast"),
    "blue": ("two", "noon", "the hills"),
    "green": ("three", "nine", "the lake"),
    "night": ("four", "midnight", "the border"),
    "mail": ("five", "six", "the city"),
    "slow": ("six", "ten", "the valley"),
}
OPENINGS = ("", "Hello. ", "Excuse me. ", "Quick question. ")
QUESTIONS = {
    "It leaves from track {track}.": ("Which track is the {train} train on?", "What track for the {train} train?"),
    "It leaves at {time}.": ("When does the {train} train leave?", "What time is the {train} train?"),
    "It goes to {place}.": ("Where does the {train} train go?", "Where is the {train} train headed?"),
}


def main() -> None:
    lines = []
    for train, (track, time, place) in TRAINS.items():
        for answer, questions in QUESTIONS.items():
            for question in (opening + question for opening in OPENINGS for question in questions):
                turns = {
                    "user": question.format(train=train),
                    "assistant": answer.format(track=track, time=time, place=place),
                }
                lines.append(
                    json.dumps({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
                )
    Path(__file__).with_name("timetable.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
