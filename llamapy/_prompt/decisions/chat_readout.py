"""Asks an ordinary chat model, by scoring each option as its reply.

A choice is asked for twice: once with its options, and once without. A large model needs the list, and is
then so sure that the other wording hardly counts. A small one favours places in the list, and does far better
without it. From each wording we take off what the model says of texts that are about nothing.
docs/decisions.md has the measurements.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from ..._util.prefixes import common_prefix
from ..chat import Chat
from ..encoder import Encoder
from ..lengths import check_fits, refuse_if_far_too_long
from .inputs import Subject
from .questions import Question, as_text, kind_of, word_of
from .readout import Odds, Probe, Scores, softmax

_LEAD_IN = "The answer is"
_YES_OR_NO = "Answer yes or no, according to the above."
_ABOUT_NOTHING = ("It was there on the table when we came in.", "Please see the note below for the details.")
# The largest corrections, in nats. A model that has seen the options, and is surer than this about nothing,
# is giving a right answer such as "no" or "other".
_MOST_FOR_YES_OR_NO, _MOST_FOR_A_LIST = 1.5, 3.0
_LEAST_SHARE = 1e-4  # of an option's probability, that is left when longer options have taken theirs


class _Wording(NamedTuple):
    """One way to ask the question of this `number`.

    `reply` is the one for the first option, and `endings` are the tokens in which the replies differ.
    """

    number: int
    text: str
    reply: str
    endings: list[list[int]]
    most_correction: float


class ChatReadout:
    def __init__(self, encoder: Encoder, questions: Sequence[Question], limit: int) -> None:
        self._encoder, self._limit, self._n_questions = encoder, limit, len(questions)
        self._wordings = [each for pair in enumerate(questions) for each in self._wordings_of(*pair)]
        # A template is rendered once for each wording and once for each input, and not for each pair.
        samples = [self._rendered(Subject(_ABOUT_NOTHING[0]), each) for each in self._wordings]
        n_shared = min(common_prefix(samples[0], each) for each in samples)
        self._tails = [each[n_shared:] for each in samples]
        self.baselines = [probe for each in _ABOUT_NOTHING for probe in self.probes(Subject(each))]

    def _wordings_of(self, number: int, question: Question) -> Iterator[_Wording]:
        words, asked = list(map(word_of, question.options)), as_text(question.text)
        meanings = "".join(
            f"\n{word}: {as_text(question.descriptions[option])}"
            for option, word in zip(question.options, words, strict=True)
            if option in question.descriptions
        )
        if kind_of(question) == "yes or no":
            replies = [word.capitalize() for word in words]
            endings = _differences([self._tokens(Subject(""), "", reply) for reply in replies])
            yield _Wording(
                number, f"{_YES_OR_NO} {asked}{meanings}", replies[0], endings, _MOST_FOR_YES_OR_NO
            )
            return
        refuse_if_far_too_long(self._encoder.vocab, words, self._limit)
        answers = (
            f"{_LEAD_IN} {words[0]}",
            _differences([self._encoder.following(f" {each}") for each in words]),
        )
        listing = (f"{meanings}\n" if meanings else " ") + _listing(words)
        yield _Wording(number, f"Question: {asked}{listing}", *answers, _MOST_FOR_A_LIST)
        if not any(map(_is_number, question.options)):  # those mean nothing by themselves
            yield _Wording(number, f"Question: {asked}", *answers, math.inf)

    def _tokens(self, subject: Subject, question: str, reply: str) -> list[int]:
        """Render a chat that ends within a reply, and so after any place for a thought."""
        chat = Chat(
            self._encoder, [*_with_question(subject, question), {"role": "assistant", "content": reply}]
        )
        refuse_if_far_too_long(self._encoder.vocab, chat.texts, self._limit)
        return chat.offer(None, None, prefill=True, effort="none").tokens()

    def _rendered(self, subject: Subject, wording: _Wording) -> list[int]:
        return self._tokens(subject, wording.text, wording.reply)[: -len(wording.endings[0])]

    def probes(self, subject: Subject) -> Iterator[Probe]:
        first, tails = self._rendered(subject, self._wordings[0]), self._tails
        n_shared = len(first) - len(tails[0])
        if first[n_shared:] != tails[0]:  # the template ends this conversation in another way
            wholes = [first, *(self._rendered(subject, each) for each in self._wordings[1:])]
            n_shared = min(common_prefix(first, each) for each in wholes)
            tails = [each[n_shared:] for each in wholes]
        head, pairs = first[:n_shared], list(zip(tails, self._wordings, strict=True))
        longest = max(len(tail) + max(map(len, each.endings)) for tail, each in pairs)
        check_fits(n_shared + longest, self._limit, "input with a question")
        return (Probe(head + tail, each.endings, n_shared) for tail, each in pairs)

    def odds(self, scores: Sequence[Scores], baselines: Sequence[Scores]) -> Iterator[Odds]:
        found: list[list[tuple[Scores, Scores]]] = [[] for _ in range(self._n_questions)]
        for index, (wording, raw) in enumerate(zip(self._wordings, scores, strict=True)):
            own = _to_their_ends(raw, wording.endings)
            of_nothing = baselines[index :: len(scores)]
            liking = np.mean([_to_their_ends(each, wording.endings) for each in of_nothing], axis=0)
            correction = np.minimum(liking.max() - liking, wording.most_correction)
            found[wording.number].append((own, own + correction))
        for pairs in found:
            yield Odds(softmax(np.sum([corrected for _, corrected in pairs], axis=0)), pairs[0][0])


def _is_number(option: object) -> bool:
    return isinstance(option, numbers.Real) and not isinstance(option, bool | Enum)


def _differences(spellings: list[list[int]]) -> list[list[int]]:
    """Leave out the tokens with which all begin."""
    n_same = min(min(common_prefix(spellings[0], each), len(each) - 1) for each in spellings)
    return [each[n_same:] for each in spellings]


def _listing(words: list[str]) -> str:
    shown = [f'"{word}"' for word in words] if any("," in word or " or " in word for word in words) else words
    return f"{', '.join(shown[:-1])} or {shown[-1]}?"


def _with_question(subject: Subject, question: str) -> list[Any]:
    """Put the question after the input, so that all questions share the input's tokens."""
    content = subject.parts or f'Text: "{as_text(subject.data)}"'
    *earlier, last = subject.messages or [{"role": "user", "content": content}]
    if last["role"] != "user":
        return [*earlier, last, {"role": "user", "content": question}]
    content, more = last["content"], f"\n\n{question}"
    joined = content + more if isinstance(content, str) else [*content, {"type": "text", "text": more}]
    return [*earlier, {**last, "content": joined}]


def _to_their_ends(scores: Scores, endings: list[list[int]]) -> Scores:
    """Take from an option, such as "billing", the probability of any that go on, as "billing error" does."""
    places = {tuple(ending): place for place, ending in enumerate(endings)}
    taken = np.zeros(len(scores))
    for ending, score in zip(map(tuple, endings), scores, strict=True):
        starts = (places.get(ending[:length]) for length in range(len(ending) - 1, 0, -1))
        if (nearest := next((each for each in starts if each is not None), None)) is not None:
            taken[nearest] += math.exp(score - scores[nearest])
    return scores + np.log(np.maximum(1 - taken, _LEAST_SHARE))
