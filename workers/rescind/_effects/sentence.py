"""The sentence that an effect gives for one of its calls. Nothing that goes wrong with it stops the call."""

import inspect
import logging
import re
import string
from collections.abc import Callable, Collection

from rescind import _values
from rescind_fence.errors import Invalid
from rescind_fence.model.plain_lines import SENTENCE_LENGTH, one_line

log = logging.getLogger("rescind")

# A format string over the arguments by name, or a function that takes the arguments, or names some of them.
Sentence = str | Callable[..., str | None]


def check(sentence: object, parameters: Collection[str] | None = None) -> None:
    """Finds what it can when the effect is declared. `parameters` is None if any name may be one."""
    if inspect.iscoroutinefunction(sentence) or not (callable(sentence) or isinstance(sentence, str | None)):
        raise Invalid("a sentence is a format string, or a plain function of the arguments that returns text")
    if not isinstance(sentence, str):
        return
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(sentence) if field is not None]
    except ValueError as error:
        raise Invalid(f"the sentence {sentence[:80]!r} is not a format string: {error}") from None
    for name in (re.split(r"[.\[]", field)[0] for field in fields):
        if not name or name.isdigit() or (parameters is not None and name not in parameters):
            raise Invalid(f"the sentence {sentence[:80]!r} has {{{name}}}, which is not an argument's name")


def say(
    effect: str, sentence: Sentence, bind: Callable[[], inspect.BoundArguments], secrets: Collection[str]
) -> str:
    """Empty if there is nothing fit to say. The sentence gets a copy of all that can be copied."""
    try:
        bound = bind()
        bound.arguments = _values.without_streams(bound.arguments)
        if isinstance(sentence, str):
            said: object = sentence.format_map({**bound.arguments, **bound.kwargs})
        else:
            said = _called(sentence, bound)
        if said is None:
            return ""
        if not isinstance(said, str) or len(said) > SENTENCE_LENGTH:
            fault = f"it is not text of up to {SENTENCE_LENGTH} characters"
        elif any(_values.shown_in(text, secrets) for text in (said, one_line(said))):
            # Stars would change an amount that had the same digits, and give those digits away.
            fault = "it has the content of a secret"
        else:
            return one_line(said)
    except (Exception, SystemExit) as error:
        # Not its message, which may quote an argument.
        fault = f"it raised {type(error).__name__}"
    log.warning("the sentence of %r was left out, since %s", effect, fault)
    return ""


def _called(sentence: Callable[..., object], bound: inspect.BoundArguments) -> object:
    """A function that does not take every argument gets those that it names."""
    signature = inspect.signature(sentence)
    try:
        signature.bind(*bound.args, **bound.kwargs)
    except TypeError:
        by_name = {**bound.arguments, **bound.kwargs}
        return sentence(**{name: by_name[name] for name in signature.parameters if name in by_name})
    return sentence(*bound.args, **bound.kwargs)
