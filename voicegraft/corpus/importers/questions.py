"""Spoken questions with the answers that count as correct, and speech with its translation."""

from collections.abc import Set
from dataclasses import replace
from pathlib import Path

from voicegraft.corpus.importers import fields
from voicegraft.corpus.importers.base import Place, RowImporter
from voicegraft.corpus.importers.rows import Row
from voicegraft.corpus.records import Answer, BadField, Message, Record

AUDIO = ("audio", "audio_filename", "wav_filename")
QUESTION = ("question", "questions", "prompt", "sentence")
ANSWERS = {  # and what separates several in one cell
    "answer": None,
    "reference": None,
    "answer_normalized_value": None,
    "answers": ";",
    "answer_normalized_aliases": ",",
}


class QuestionsImporter(RowImporter):
    """Reads test sets such as OpenAudioBench, Llama Questions and VoiceBench."""

    def claims(self, names: Set[str]) -> bool:
        is_another = not names.isdisjoint({"messages", "audio_filepath", "question_audio", "user_audio", "reply"})
        is_another |= {"path", "sentence"} <= names
        return not (is_another or names.isdisjoint(AUDIO) or names.isdisjoint({*ANSWERS, "translation"}))

    def convert(self, row: Row, place: Place) -> list[Record]:
        column = next((name for name in AUDIO if name in row), AUDIO[0])
        audio = place.required_audio(row, column)
        name = fields.text(row, column) if isinstance(audio.content, Path) and isinstance(row[column], str) else None
        if name and column == "audio_filename" and not place.options.root and place.locate("audios").is_dir():
            audio = replace(audio, content=place.locate(f"audios/{name}"))
        question = next(filter(None, (fields.text(row, each) for each in QUESTION)), None)
        answers = [answer for each, separator in ANSWERS.items() for answer in fields.texts(row, each, separator)]
        if "translation" in row:
            reply = Message("assistant", fields.required_text(row, "translation"))
        elif answers:
            reply = Answer("assistant", answers[0], answers=tuple(dict.fromkeys(answers)))
        else:
            raise BadField(next((each for each in ANSWERS if each in row), "answer"), "it is missing or empty")
        return [
            Record(fields.text(row, "id") or name or "", (Message("user", transcript=question, audio=audio), reply))
        ]
