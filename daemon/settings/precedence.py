"""Decides which value wins when the command line, the environment and the config file give the same setting."""

from collections.abc import Sequence

from treadle.daemon.settings.sources.given import GivenValue

# Each set holds several ways to say one thing. A source that uses one hides them all in the sources below it.
ALTERNATIVE_FLAGS = (
    {"--model", "--hf-repo", "--hf-file"},
    {"--model-draft", "--hf-repo-draft"},
    {"--chat-template", "--chat-template-file"},
    {"--grammar", "--grammar-file", "--json-schema", "--json-schema-file", "--regex"},
    {"--rope-scale", "--rope-freq-scale", "--ropeconfig"},
)
# This flag only narrows --hf-repo, which may come from a lower source, so it hides no alternative.
_REFINING_FLAG = "--hf-file"


def apply_precedence(*sources: Sequence[GivenValue]) -> list[GivenValue]:
    """The values that no higher source hides. The sources come highest first.

    A list is replaced whole, and never joined with a lower source's. A hidden value is not checked.
    """
    winners: list[GivenValue] = []
    for source in sources:
        flags_above = {flag for winner in winners for flag in winner.setting.flags}
        hidden_flags = set(flags_above)
        for alternatives in ALTERNATIVE_FLAGS:
            if alternatives & (flags_above - {_REFINING_FLAG}):
                hidden_flags |= alternatives
        winners += [given for given in source if hidden_flags.isdisjoint(given.setting.flags)]
    return winners
