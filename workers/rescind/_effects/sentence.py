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

# A format string over the arguments by name, or a function that takes the arguments.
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
    """Empty if there is nothing fit to say. `bind` gives a copy, so that the call cannot be changed."""
    try:
        bound = bind()
        if isinstance(sentence, str):
            said: object = sentence.format_map({**bound.arguments, **bound.kwargs})
        else:
            said = sentence(*bound.args, **bound.kwargs)
        if said is None:
            return ""
        if isinstance(said, str) and len(said) <= SENTENCE_LENGTH:
            return one_line(_values.redact(said, secrets))
        fault = f"it is not text of up to {SENTENCE_LENGTH} characters"
    except (Exception, SystemExit) as error:
        # Not its message, which may quote an argument.
        fault = f"it raised {type(error).__name__}"
    log.warning("the sentence of %r was left out, since %s", effect, fault)
    return ""
