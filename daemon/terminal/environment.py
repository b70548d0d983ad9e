"""The state that a terminal chat needs in templated and raw mode alike: the client, the screen and request fields."""

from dataclasses import dataclass

from treadle.daemon.terminal.client import DaemonClient, Json
from treadle.daemon.terminal.screen import ChatScreen


@dataclass(slots=True)
class ChatEnvironment:
    """The connection and the settings of a terminal chat, and the limits that follow from them."""

    client: DaemonClient
    screen: ChatScreen
    context_tokens: int
    daemon_defaults: Json
    fields: Json  # from flags and `/set`: they go with every request, and override the daemon's defaults

    @property
    def uses_guidance(self) -> bool:
        """Whether classifier-free guidance is on, without which a negative prompt does nothing."""
        return bool((self.daemon_defaults | self.fields).get("cfg_scale", 1) != 1)

    @property
    def max_tokens(self) -> int:
        """The limit on an answer: the chat's own, or else the daemon's `--predict`. -1 is no limit."""
        own_limit: int = self.fields.get("max_tokens", -1)
        return own_limit if own_limit >= 0 else int(self.daemon_defaults.get("max_tokens", -1))

    @property
    def max_prompt_tokens(self) -> int:
        """The longest prompt that is sent uncut.

        It leaves room for the answer: an eighth of the context, or `max_tokens` if that is less.
        """
        answer_tokens = max(1, self.context_tokens // 8)
        if self.max_tokens > 0:
            answer_tokens = min(answer_tokens, self.max_tokens)
        return self.context_tokens - answer_tokens

    def list_tokens(self, title: str, prompt: str | list[int], add_special: bool = False) -> None:
        """Shows a prompt token by token, for `--verbose-prompt`."""
        body = {"content": prompt, "with_pieces": True, "add_special": add_special}
        self.screen.show_tokens(title, self.client.request_json("/tokenize", body)["tokens"])
